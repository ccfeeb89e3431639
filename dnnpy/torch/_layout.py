"""How a layer's weights, scales and zero points lie in one tensor of bytes."""

import functools
import json
import math
from collections.abc import Mapping
from typing import Any

from .. import (
    RUNTIME,
    Attr,
    Descriptor,
    DType,
    Engine,
    FullyConnectedDesc,
    GroupedMatmulDesc,
    MemoryDesc,
    Quant,
    Unimplemented,
)
from ..post_ops import Glu
from ._weights import MINS, PARAMETERS, SUPER_MINS, SUPER_SCALES, VALUES, Weights

_VERSION, _VERSION_WITH_SETTINGS, _VERSION_WITH_EXPERTS = 1, 1.1, 1.2
"""Only a layout that needs a later one has it, so that earlier releases read all others."""
_ALIGNMENT = 256


class Layout:
    """Its `text` goes into exported programs and pickles, and means the same on every device.

    A layer's tensors are [OC, IC]. Those of experts are [experts, IC, OC], as in a grouped matmul.
    """

    def __init__(self, text: str) -> None:
        fields = json.loads(text)
        if fields["version"] not in (_VERSION, _VERSION_WITH_SETTINGS, _VERSION_WITH_EXPERTS):
            raise Unimplemented(
                f"these weights are stored in version {fields['version']} of the layout, but this "
                f"release reads up to {_VERSION_WITH_EXPERTS}: upgrade dnnpy"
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
        self.outputs, self.columns = matrix_shape(values := self.descs[VALUES])
        self.experts = values.dims[0] if len(values.dims) == 3 else 0
        self.types = {name: desc.dtype for name, desc in self.descs.items()}

    def plain(self) -> "Layout":
        """Row-major, and so the same whatever device made it."""
        descs = {name: plain_desc(desc.dims, desc.dtype) for name, desc in self.descs.items()}
        return layout_from(descs, self)

    def attr(self, argument: str, tag: str | None = None, glu: Glu | None = None) -> Attr:
        """The weights' parameters, as those of `argument`."""
        quants: dict[str, Any] = {
            field: {argument: self._quant(name, tag)}
            for name, field in PARAMETERS.items()
            if name in self.descs
        }
        codebooks = {argument: self.codebook} if self.codebook else None
        return Attr(
            **quants, codebooks=codebooks, fpmath=self.fpmath, post_ops=[glu] if glu else ()
        )

    def describe(
        self,
        engine: Engine,
        dtype: DType,
        bias: MemoryDesc | None = None,
        tag: str | None = None,
        glu: Glu | None = None,
    ) -> Descriptor:
        """The layer for any number of rows. A `tag` replaces the layouts' own."""
        weights = self.descs[VALUES]
        outputs = self.outputs // (self.experts or 1) // (2 if glu else 1)
        dst, src = (MemoryDesc((RUNTIME, features), dtype) for features in (outputs, self.columns))
        if tag:
            weights = MemoryDesc(weights.dims, weights.dtype, tag)
        kind = GroupedMatmulDesc if self.experts else FullyConnectedDesc
        return kind(engine, src, weights, dst, bias, self.attr(VALUES, tag, glu))

    def _quant(self, name: str, tag: str | None) -> Quant:
        desc = self.descs[name]
        if desc.dims[1] == 1:
            axes: Any = (0, 2) if self.experts else (0,)
            return Quant(axes=axes, dtype=desc.dtype, tag=tag or desc.tag)
        size = self.super_group_size if name in (SUPER_SCALES, SUPER_MINS) else self.group_size
        axes, groups = ((0, 1, 2), (size, 1)) if self.experts else ((0, 1), (1, size))
        return Quant(axes=axes, groups=groups, dtype=desc.dtype, tag=tag or desc.tag)


parse = functools.cache(Layout)


def layout_from(
    descs: Mapping[str, MemoryDesc], like: Layout | Weights, fpmath: str | None = None
) -> Layout:
    """With the groups and the codebook of `like`."""
    tensors = {name: (desc.dims, str(desc.dtype), _order(desc)) for name, desc in descs.items()}
    given = {"super_group_size": like.super_group_size, "codebook": like.codebook, "fpmath": fpmath}
    settings = {name: value for name, value in given.items() if value}
    version = _VERSION_WITH_SETTINGS if settings or MINS in descs else _VERSION
    version = _VERSION_WITH_EXPERTS if len(descs[VALUES].dims) == 3 else version
    fields = {"version": version, "group_size": like.group_size, "tensors": tensors, **settings}
    return parse(json.dumps(fields, separators=(",", ":")))


@functools.cache
def preferred(layout: Layout, engine: Engine, dtype: DType, fpmath: str | None = None) -> Layout:
    """The layout that the engine's kernels read fastest beside activations of `dtype`."""
    args = layout_from(layout.descs, layout, fpmath).describe(engine, dtype, tag="any").args
    return layout_from({name: args[name] for name in layout.descs}, layout, fpmath)


def plain_desc(dims: tuple[int, ...], dtype: DType) -> MemoryDesc:
    """Each output's inputs lie side by side, as in a torch tensor of the `matrix_shape`."""
    return MemoryDesc(dims, dtype, "acb" if len(dims) == 3 else None)


def matrix_shape(desc: MemoryDesc) -> tuple[int, int]:
    """[OC, IC], where OC counts the outputs of all experts."""
    return desc.dims[0] * math.prod(desc.dims[2:]), desc.dims[1]


def _order(desc: MemoryDesc) -> Any:
    return desc.tag if desc == MemoryDesc(desc.dims, desc.dtype, desc.tag) else desc.strides
