"""Softmax and RMS norm."""

from ..._axes import UNIT
from ..._engine import Engine
from ..._errors import InvalidArguments, Unimplemented
from ..._extents import as_integer
from ..._memory_desc import MemoryDesc
from ...attrs._choices import as_flag, as_real
from ...attrs.attr import Attr
from ...gpu.layers.rows import RMS_NORM, SOFTMAX, RmsNormProblem, SoftmaxProblem
from ...gpu.view import View
from ..descriptor import Descriptor, Work
from ..side_views import Descs, broadcast_view
from . import layouts
from .layouts import Views

_SCALES = (1e-30, 1e30)


class SoftmaxDesc(Descriptor):
    """`dst = softmax(scale * src)` along `axis`. dst may be src, in place.

    With `causal`, each call takes a `causal_offset`, and query `i` sees the keys up to
    `i + causal_offset`; the others become 0. Keys run along `axis`, and queries along the last of
    the other axes.
    """

    _kind = "softmax"
    _prop_kind = "forward_inference"
    _in_place = ("src",)

    def __init__(
        self,
        engine: Engine,
        src: MemoryDesc,
        dst: MemoryDesc | None = None,
        axis: int = -1,
        attr: Attr | None = None,
        *,
        scale: float = 1.0,
        causal: bool = False,
        impl: str | None = None,
    ) -> None:
        self._axis, self._causal = as_integer("axis", axis), as_flag("causal", causal)
        self._scale = as_real("scale", scale)
        if not _SCALES[0] <= abs(self._scale) <= _SCALES[1]:
            raise InvalidArguments(f"scale={scale} must be from 1e-30 to 1e30 in magnitude")
        descs = {"src": src, "dst": layouts.output_like("src", src, dst)}
        super().__init__(engine, descs, attr, impl, (self._axis, self._scale, self._causal))

    def _views(self, descs: Descs) -> dict[str, View]:
        views = layouts.same_shape_views(descs, ["src"], "dst")
        dims = descs["src"].dims
        is_last = layouts.checked_axis("axis", self._axis, dims) == len(dims) - 1
        if not is_last and layouts.depends_on_axis_order(self.attr):
            raise Unimplemented(
                f"axis={self._axis}: dropout, stochastic rounding and dynamic scales need the last"
            )
        if self._causal:
            views["causal_offset"] = layouts.index_view("causal_offset", dims)
        return layouts.with_side_views(self.attr, views, descs, ("src", "dst"))

    def _work(self, views: Views) -> Work:
        order = list(range(len(views["dst"].extents)))
        order.append(order.pop(self._axis))
        fields = layouts.problem_fields(self.attr, layouts.transposed(views, order))
        return [(SOFTMAX, SoftmaxProblem(scale=self._scale, **fields))]

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        axis = self._axis % len(descs["src"].dims)
        settings = f"axis:{axis} scale:{self._scale:g} causal:{int(self._causal)}"
        return settings, super()._problem_text(descs)[1]


class RmsNormDesc(Descriptor):
    """`dst = src / sqrt(mean(src ** 2) + epsilon) * weights`, the mean being over the last axis.

    `weights` is optional, and broadcasts against src as in numpy. dst may be src, in place.
    """

    _kind = "rms_norm"
    _prop_kind = "forward_inference"
    _in_place = ("src",)

    def __init__(
        self,
        engine: Engine,
        src: MemoryDesc,
        weights: MemoryDesc | None = None,
        dst: MemoryDesc | None = None,
        attr: Attr | None = None,
        *,
        epsilon: float = 1e-5,
        impl: str | None = None,
    ) -> None:
        self._epsilon = as_real("epsilon", epsilon)
        if self._epsilon < 0:
            raise InvalidArguments(f"epsilon={epsilon} must be at least 0")
        descs = {"src": src} | ({} if weights is None else {"weights": weights})
        descs["dst"] = layouts.output_like("src", src, dst)
        super().__init__(engine, descs, attr, impl, self._epsilon)

    def _views(self, descs: Descs) -> dict[str, View]:
        views = layouts.same_shape_views(descs, ["src"], "dst")
        if not descs["src"].dims:
            raise InvalidArguments("src has rank 0, but needs an axis to take the mean over")
        if "weights" in descs:
            views["weights"] = View.of("weights", layouts.laid_out_like(descs["weights"], ()))
            self._broadcast_weights(views)
        return layouts.with_side_views(self.attr, views, descs, ("src", "dst"))

    def _work(self, views: Views) -> Work:
        if "weights" in views:
            views = {**views, "weights": self._broadcast_weights(views)}
        fields = layouts.problem_fields(self.attr, views)
        return [(RMS_NORM, RmsNormProblem(epsilon=self._epsilon, **fields))]

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        return f"epsilon:{self._epsilon:g}", super()._problem_text(descs)[1]

    @staticmethod
    def _broadcast_weights(views: Views) -> View:
        weights, dims = views["weights"].desc, views["dst"].extents
        ones = (UNIT,) * (len(dims) - len(weights.dims))
        return broadcast_view("weights", weights._with_axes(ones + weights._axes), dims)
