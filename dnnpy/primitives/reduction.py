"""Reductions along any axes."""

import math
from typing import Any

from .._codegen.view import View
from .._core.errors import InvalidArguments
from .._core.extents import format_dims
from .._core.memory_desc import MemoryDesc
from .._runtime.engine import Engine
from ..attrs.attr import Attr
from ..attrs.choices import as_real, one_of
from ..gpu.generic.reduction.problems import ALGS, NORMS, ReductionProblem
from ..gpu.generic.reduction.tiles import REDUCTION
from .base import images, layouts
from .base.descriptor import Descriptor, Work
from .base.layouts import Views
from .base.side_views import Descs


class ReductionDesc(Descriptor):
    """Reduces each axis of src along which dst has an extent of 1.

    `alg` is "max", "min", "sum", "mul", "mean", or a norm of `T = sum(abs(src) ** p)`:
    "norm_lp_power_p_max" is `max(T, epsilon)`, "norm_lp_power_p_sum" is `T + epsilon`, and
    "norm_lp_max" and "norm_lp_sum" are the p-th roots of those.
    """

    _kind = "reduction"

    def __init__(
        self,
        engine: Engine,
        alg: str,
        src: MemoryDesc,
        dst: MemoryDesc,
        attr: Attr | None = None,
        *,
        p: float = 1.0,
        epsilon: float = 0.0,
        impl: str | None = None,
    ) -> None:
        self._alg = one_of("alg", alg, ALGS, "reduction_")
        self._p, self._epsilon = as_real("p", p), as_real("epsilon", epsilon)
        if self._alg in NORMS and not 1 <= self._p < math.inf:
            raise InvalidArguments(f"p={p} must be finite and at least 1")
        settings = (self._alg, self._p, self._epsilon)
        super().__init__(engine, {"src": src, "dst": dst}, attr, impl, settings)

    def _views(self, descs: Descs) -> dict[str, View]:
        before, after = descs["src"].dims, descs["dst"].dims
        given = self._given["src"].dims, self._given["dst"].dims
        if len(before) != len(after) or any(
            stated != 1 and extent != made
            for extent, made, stated in zip(before, after, given[1], strict=True)
        ):
            raise InvalidArguments(
                f"src has dims {before} and dst {after}: dst's must be src's, or stated as 1"
            )
        if given[0] == given[1]:
            raise InvalidArguments(f"src and dst both have dims {before}: no axis is reduced")
        images.require_any_order(self.attr)
        src, dst = _laid_out(descs)
        views = {"src": View.of("src", src), "dst": View.of("dst", dst, written=True)}
        return layouts.with_side_views(self.attr, views, descs, ("src", "dst"))

    def _work(self, views: Views) -> Work:
        settings = {"alg": self._alg, "p": self._p, "epsilon": self._epsilon}
        src, dst = _laid_out(self._given)
        return reduction_work(views, self.attr, src, dst, **settings)

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        dims = ":".join(format_dims(descs[name].dims) for name in ("src", "dst"))
        return f"alg:reduction_{self._alg} p:{self._p:g} eps:{self._epsilon:g}", dims


def _laid_out(descs: Descs) -> tuple[MemoryDesc, ...]:
    return images.laid_out_alike(descs["src"], descs["dst"], tuple(range(len(descs["src"].dims))))


def reduction_work(
    views: Views, attr: Attr, src: MemoryDesc, dst: MemoryDesc, **settings: Any
) -> Work:
    """`src` and `dst` are the descriptor's own, so that every call has one order of axes."""
    *outer, last = images.memory_order(src)
    reduced = [axis for axis in outer if src.dims[axis] != dst.dims[axis]]
    kept = [axis for axis in outer if axis not in reduced]
    fields = layouts.problem_fields(attr, layouts.transposed(views, (*kept, *reduced, last)))
    along_rows = src.dims[last] != dst.dims[last]
    problem = ReductionProblem(kept=len(kept), along_rows=along_rows, **settings, **fields)
    return [(REDUCTION, problem)]
