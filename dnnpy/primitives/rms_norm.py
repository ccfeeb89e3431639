"""RMS norm."""

from .._codegen.view import View
from .._core.axes import UNIT
from .._core.errors import InvalidArguments
from .._core.memory_desc import MemoryDesc, layout_of, with_axes
from .._runtime.engine import Engine
from ..attrs.attr import Attr
from ..attrs.choices import as_real
from ..gpu.generic.rows.rows import RMS_NORM, RmsNormProblem
from .base import layouts
from .base.descriptor import Descriptor, Work
from .base.layouts import Views
from .base.side_views import Descs, broadcast_view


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
        return broadcast_view("weights", with_axes(weights, ones + layout_of(weights).axes), dims)
