"""The fully connected layer: `dst[row, o] = bias[o] + sum of src[row, j] * weights[o, j]`."""

from collections.abc import Mapping

import attrs

from ..._codegen.view import View
from ..._core.memory_desc import MemoryDesc, layout_of, with_axes
from ..._runtime.engine import Engine
from ...attrs.attr import Attr
from ..base.descriptor import Work
from ..base.side_views import Descs, side_views
from ..gemm import gemm_work
from .features import broadcast, swapped, transposed
from .layer import LayerDesc


class FullyConnectedDesc(LayerDesc):
    """Validates a fully connected layer, and picks the nested gemm's kernel.

    `weights` are [OC, IC] against a `src` of [rows.., IC], or [OC, IC, spatial..] against
    [MB, IC, spatial..]. `dst` is [rows.., OC] and `bias` is [OC]. It takes every attribute of
    matmul; masks and groups refer to each argument's own axes.
    """

    _prop_kind = "forward_inference"
    _names = ("src", "weights", "dst", "bias")
    _written = ("dst",)

    def __init__(
        self,
        engine: Engine,
        src: MemoryDesc,
        weights: MemoryDesc,
        dst: MemoryDesc,
        bias: MemoryDesc | None = None,
        attr: Attr | None = None,
        *,
        impl: str | None = None,
    ) -> None:
        descs = {"src": src, "weights": weights, "bias": bias, "dst": dst}
        super().__init__(engine, descs, attr, impl)

    def _views(self, descs: Descs) -> dict[str, View]:
        views = self._main_views(descs)
        for name, view in side_views(self.attr, views, descs, ("src", "weights", "dst")).items():
            if view.desc.is_any and self._has_features(name) and set(view.desc.dims[1:]) != {1}:
                # Its repeats along the other axes leave a kernel no layout to choose.
                view = attrs.evolve(view, desc=MemoryDesc(view.desc.dims, view.dtype))
            views[name] = view
        return views

    def _work(self, views: Mapping[str, View]) -> Work:
        rows = views["dst"].extents[:-1]
        flat = self._flattened(views)
        for name, view in flat.items():
            if name.startswith("weights"):
                flat[name] = broadcast(transposed(view), rows[:-1])
            elif name == "bias":
                flat[name] = broadcast(view, rows)
        return gemm_work(flat, self.attr)

    def _argument_desc(self, argument: str, resolved: MemoryDesc) -> MemoryDesc:
        if argument == "bias":
            return with_axes(resolved, layout_of(resolved).axes[-1:])
        if argument.startswith("weights"):
            resolved = swapped(with_axes(resolved, layout_of(resolved).axes[-2:]))
        return super()._argument_desc(argument, resolved)
