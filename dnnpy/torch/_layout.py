"""How a layer's weights, scales and zero points lie in one tensor of bytes."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from .. import RUNTIME, Attr, DType, Engine, FullyConnectedDesc, MemoryDesc, Quant, Unimplemented
from ._weights import SCALES, VALUES, ZERO_POINTS

_VERSION = 1
_ALIGNMENT = 256


class Layout:
    """Its `text` goes into exported programs and pickles, and means the same on every device."""

    def __init__(self, text: str) -> None:
        fields = json.loads(text)
        if fields["version"] != _VERSION:
            raise Unimplemented(
                f"these weights are stored in version {fields['version']} of the layout, but this "
                f"release reads version {_VERSION}: upgrade dnnpy"
            )
        self.text = text
        self.group_size: int = fields["group_size"]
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
        return layout_from(descs, self.group_size)

    def attr(self, argument: str, tag: str | None = None) -> Attr:
        """The scales and zero points, as those of `argument`."""
        scales, zero_points = (
            {argument: self._quant(self.descs[name], tag)} if name in self.descs else {}
            for name in (SCALES, ZERO_POINTS)
        )
        return Attr(scales=scales, zero_points=zero_points)

    def describe(
        self, engine: Engine, dtype: DType, bias: MemoryDesc | None = None, tag: str | None = None
    ) -> FullyConnectedDesc:
        """The layer for any number of rows. A `tag` replaces the layouts' own."""
        weights = self.descs[VALUES]
        dst, src = (MemoryDesc((RUNTIME, features), dtype) for features in weights.dims)
        if tag:
            weights = MemoryDesc(weights.dims, weights.dtype, tag)
        return FullyConnectedDesc(engine, src, weights, dst, bias, self.attr(VALUES, tag))

    def _quant(self, desc: MemoryDesc, tag: str | None) -> Quant:
        if desc.dims[1] == 1:
            return Quant(axes=(0,), dtype=desc.dtype, tag=tag or desc.tag)
        groups = (1, self.group_size)
        return Quant(axes=(0, 1), groups=groups, dtype=desc.dtype, tag=tag or desc.tag)


parse = functools.cache(Layout)


def layout_from(descs: Mapping[str, MemoryDesc], group_size: int) -> Layout:
    tensors = {name: (desc.dims, str(desc.dtype), _order(desc)) for name, desc in descs.items()}
    fields = {"version": _VERSION, "group_size": group_size, "tensors": tensors}
    return parse(json.dumps(fields, separators=(",", ":")))


@functools.cache
def preferred(layout: Layout, engine: Engine, dtype: DType) -> Layout:
    """The layout that the engine's kernels read fastest beside activations of `dtype`."""
    args = layout.describe(engine, dtype, tag="any").args
    return layout_from({name: args[name] for name in layout.descs}, layout.group_size)


def _order(desc: MemoryDesc) -> Any:
    return desc.tag if desc == MemoryDesc(desc.dims, desc.dtype, desc.tag) else desc.strides
