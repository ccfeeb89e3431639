"""The gradients of a fully connected layer. Outputs are overwritten, not added to."""

from collections.abc import Mapping

import attrs

from ..._codegen.view import View
from ..._core.errors import Unimplemented
from ..._core.frozen_map import FrozenMap
from ..._core.memory_desc import MemoryDesc, layout_of, with_axes
from ..._runtime.engine import Engine
from ...attrs.attr import Attr
from ...gpu.generic.reduction.column_sums import COLUMN_SUMS, ColumnSumsProblem
from ..base.descriptor import Work
from ..base.side_views import Descs, side_views
from ..gemm import gemm_work
from .features import broadcast, joined, transposed
from .layer import LayerDesc


class _BackwardDesc(LayerDesc):
    def _views(self, descs: Descs) -> dict[str, View]:
        for field in ("scales", "zero_points", "precomputed_reductions", "post_ops", "dropout"):
            if getattr(self.attr, field):
                raise Unimplemented(f"attr has {field}, which only the forward direction takes")
        views = self._main_views(descs)
        return views | side_views(self.attr, views, descs, (), dst=self._written[0])

    def _gemm(self, src: View, weights: View, dst: View, views: Mapping[str, View]) -> Work:
        operands = {"src": src, "weights": weights, "dst": dst}
        if seed := views.get("rounding_seed"):
            desc = MemoryDesc((1,) * len(dst.extents), seed.dtype)
            operands["rounding_seed"] = View.of(seed.argument, desc, dst.extents, takes_number=True)
        return gemm_work(operands, self.attr)


class FullyConnectedBackwardDataDesc(_BackwardDesc):
    """`diff_src[row, j] = sum over o of diff_dst[row, o] * weights[o, j]`."""

    _prop_kind = "backward_data"
    _names = ("diff_src", "weights", "diff_dst", "diff_bias")
    _written = ("diff_src",)

    def __init__(
        self,
        engine: Engine,
        diff_src: MemoryDesc,
        weights: MemoryDesc,
        diff_dst: MemoryDesc,
        attr: Attr | None = None,
        *,
        impl: str | None = None,
    ) -> None:
        descs = {"diff_src": diff_src, "weights": weights, "diff_dst": diff_dst}
        super().__init__(engine, descs, attr, impl)

    def _work(self, views: Mapping[str, View]) -> Work:
        flat = self._flattened(views)
        weights = broadcast(flat["weights"], flat["diff_dst"].extents[:-2])
        return self._gemm(flat["diff_dst"], weights, flat["diff_src"], views)

    def _argument_desc(self, argument: str, resolved: MemoryDesc) -> MemoryDesc:
        if argument == "weights":
            resolved = with_axes(resolved, layout_of(resolved).axes[-2:])
        return super()._argument_desc(argument, resolved)


class FullyConnectedBackwardWeightsDesc(_BackwardDesc):
    """`diff_weights[o, j] = sum over rows of diff_dst[row, o] * src[row, j]`.

    `diff_bias[o]` is the sum of `diff_dst[row, o]`.
    """

    _prop_kind = "backward_weights"
    _names = ("src", "diff_weights", "diff_dst", "diff_bias")
    _written = ("diff_weights", "diff_bias")

    def __init__(
        self,
        engine: Engine,
        src: MemoryDesc,
        diff_weights: MemoryDesc,
        diff_dst: MemoryDesc,
        diff_bias: MemoryDesc | None = None,
        attr: Attr | None = None,
        *,
        impl: str | None = None,
    ) -> None:
        descs = {
            "src": src,
            "diff_weights": diff_weights,
            "diff_bias": diff_bias,
            "diff_dst": diff_dst,
        }
        super().__init__(engine, descs, attr, impl)

    def _views(self, descs: Descs) -> dict[str, View]:
        views = super()._views(descs)
        # Activations change with every step, so packing them for a kernel would not pay.
        for name in ("src", "diff_dst"):
            if (desc := views[name].desc).is_any:
                views[name] = attrs.evolve(views[name], desc=MemoryDesc(desc.dims, desc.dtype))
        return views

    def _work(self, views: Mapping[str, View]) -> Work:
        flat = self._flattened(views)
        rows = tuple(range(len(flat["diff_dst"].extents) - 1))
        src, diff_dst = joined(flat["src"], rows), joined(flat["diff_dst"], rows)
        work = self._gemm(transposed(diff_dst), src, flat["diff_weights"], views)
        if "diff_bias" not in views:
            return work
        sums = ColumnSumsProblem(views=FrozenMap({"src": diff_dst, "dst": views["diff_bias"]}))
        return [*work, (COLUMN_SUMS, sums)]
