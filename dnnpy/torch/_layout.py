"""How a layer's weights, scales and zero points lie in one tensor of bytes."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from .. import RUNTIME, Attr, DType, Engine, FullyConnectedDesc, MemoryDesc, Quant, Unimplemented
from ._weights import MINS, PARAMETERS, SUPER_MINS, SUPER_SCALES, VALUES, Weights

_VERSION, _VERSION_WITH_SETTINGS = 1, 1.1
"""Only a layout that needs the later one has it, so that earlier releases read all others."""
_ALIGNMENT = 256


class Layout:
    """Its `text` goes into exported programs and pickles, and means the same on every device."""

    def __init__(self, text: str) -> None:
        fields = json.loads(text)
        if fields["version"] not in (_VERSION, _VERSION_WITH_SETTINGS):
            raise Unimplemented(
                f"these weights are stored in version {fields['version']} of the layout, but this "
                f"release reads up to {_VERSION_WITH_SETTINGS}: upgrade dnnpy"
            )
        self.text = text
        self.group_size: int = fields["group_size"]
        self.super_group_size: int = fields.get("super_group_size", 0)
        self.codebook: tuple[float, ...] = tuple(fields.get("codebook", ()))
        self.fpmath: str | None = fields.get("fpmath")
        self.descs: dict[str, MemoryDesc] = {}
        self.offsets: dict[str, int] = {}
        self.nbytes = 0
        for name, (dims, dtype, order) in fields["tensors"].items():
            desc = MemoryDesc(
                dims, dtype, **{"tag" if isinstance(order, str) else "strides": order}
            )
            self.descs[name], self.offsets[name] = desc, self.nbytes
            self.nbytes += desc.nbytes + -desc.nbytes % _ALIGNMENT
        self.outputs, self.columns = self.descs[VALUES].dims
        self.types = {name: desc.dtype for name, desc in self.descs.items()}

    def plain(self) -> "Layout":
        """Row-major, and so the same whatever device made it."""
        descs = {name: MemoryDesc(desc.dims, desc.dtype) for name, desc in self.descs.items()}
        return layout_from(descs, self)

    def attr(self, argument: str, tag: str | None = None) -> Attr:
        """The weights' parameters, as those of `argument`."""
        quants: dict[str, Any] = {
            field: {argument: self._quant(name, tag)}
            for name, field in PARAMETERS.items()
            if name in self.descs
        }
        codebooks = {argument: self.codebook} if self.codebook else None
        return Attr(**quants, codebooks=codebooks, fpmath=self.fpmath)

    def describe(
        self, engine: Engine, dtype: DType, bias: MemoryDesc | None = None, tag: str | None = None
    ) -> FullyConnectedDesc:
        """The layer for any number of rows. A `tag` replaces the layouts' own."""
        weights = self.descs[VALUES]
        dst, src = (MemoryDesc((RUNTIME, features), dtype) for features in weights.dims)
        if tag:
            weights = MemoryDesc(weights.dims, weights.dtype, tag)
        return FullyConnectedDesc(engine, src, weights, dst, bias, self.attr(VALUES, tag))

    def _quant(self, name: str, tag: str | None) -> Quant:
        desc = self.descs[name]
        if desc.dims[1] == 1:
            return Quant(axes=(0,), dtype=desc.dtype, tag=tag or desc.tag)
        groups = (
            1,
            self.super_group_size if name in (SUPER_SCALES, SUPER_MINS) else self.group_size,
        )
        return Quant(axes=(0, 1), groups=groups, dtype=desc.dtype, tag=tag or desc.tag)


parse = functools.cache(Layout)


def layout_from(
    descs: Mapping[str, MemoryDesc], like: Layout | Weights, fpmath: str | None = None
) -> Layout:
    """With the groups and the codebook of `like`."""
    tensors = {name: (desc.dims, str(desc.dtype), _order(desc)) for name, desc in descs.items()}
    given = {"super_group_size": like.super_group_size, "codebook": like.codebook, "fpmath": fpmath}
    settings = {name: value for name, value in given.items() if value}
    version = _VERSION_WITH_SETTINGS if settings or MINS in descs else _VERSION
    fields = {"version": version, "group_size": like.group_size, "tensors": tensors, **settings}
    return parse(json.dumps(fields, separators=(",", ":")))


@functools.cache
def preferred(layout: Layout, engine: Engine, dtype: DType, fpmath: str | None = None) -> Layout:
    """The layout that the engine's kernels read fastest beside activations of `dtype`."""
    args = layout_from(layout.descs, layout, fpmath).describe(engine, dtype, tag="any").args
    return layout_from({name: args[name] for name in layout.descs}, layout, fpmath)


def _order(desc: MemoryDesc) -> Any:
    return desc.tag if desc == MemoryDesc(desc.dims, desc.dtype, desc.tag) else desc.strides
