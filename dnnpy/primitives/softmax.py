"""Softmax."""

from .._codegen.view import View
from .._core.errors import InvalidArguments, Unimplemented
from .._core.extents import as_integer
from .._core.memory_desc import MemoryDesc
from .._runtime.engine import Engine
from ..attrs.attr import Attr
from ..attrs.choices import as_flag, as_real
from ..gpu.generic.rows.rows import SOFTMAX, SoftmaxProblem
from .base import layouts
from .base.descriptor import Descriptor, Work
from .base.layouts import Views
from .base.side_views import Descs

_SCALES = (1e-30, 1e30)


class SoftmaxDesc(Descriptor):
    """`dst = softmax(scale * src)` along `axis`. dst may be src, in place.

    With `causal`, each call takes a `causal_offset`, and query `i` sees the keys up to
    `i + causal_offset`; the others become 0. Keys run along `axis`, and queries along the last of
    the other axes.

    `log` gives the logarithm. A row whose visible keys are all -inf gives NaN, or zeros with
    `inf_as_zero`.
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
        log: bool = False,
        inf_as_zero: bool = False,
        impl: str | None = None,
    ) -> None:
        self._axis, self._causal = as_integer("axis", axis), as_flag("causal", causal)
        self._log, self._inf_as_zero = as_flag("log", log), as_flag("inf_as_zero", inf_as_zero)
        self._scale = as_real("scale", scale)
        if not _SCALES[0] <= abs(self._scale) <= _SCALES[1]:
            raise InvalidArguments(f"scale={scale} must be from 1e-30 to 1e30 in magnitude")
        descs = {"src": src, "dst": layouts.output_like("src", src, dst)}
        settings = (self._axis, self._scale, self._causal, self._log, self._inf_as_zero)
        super().__init__(engine, descs, attr, impl, settings)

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
        problem = SoftmaxProblem(
            scale=self._scale, log=self._log, inf_as_zero=self._inf_as_zero, **fields
        )
        return [(SOFTMAX, problem)]

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        axis = self._axis % len(descs["src"].dims)
        settings = f"axis:{axis} scale:{self._scale:g} causal:{int(self._causal)}"
        if self._log or self._inf_as_zero:
            alg = ("log" if self._log else "accurate") + "_inf_as_zero" * self._inf_as_zero
            settings = f"alg:softmax_{alg} {settings}"
        return settings, super()._problem_text(descs)[1]
