"""Reorders that keep the innermost axis, run as a concat of one source."""

from collections.abc import Sequence

from ...._codegen.concat_problem import ConcatProblem
from ...._codegen.kernel import Kernel, Launch, require
from ...._codegen.problem import ReorderProblem
from ...._core.device_facts import DeviceFacts
from ...._core.frozen_map import FrozenMap
from ....attrs.post_ops import Eltwise
from .transpose import innermost_axis


class ReorderLines(Kernel[ReorderProblem]):
    """Channels-last to and from blocked, one block size to another, and changes of type."""

    name = "generic:reorder:lines"
    writes_padding = True

    def __init__(self, on_cpu: Kernel[ConcatProblem], elsewhere: Kernel[ConcatProblem]) -> None:
        self._on_cpu, self._elsewhere = on_cpu, elsewhere

    def check(self, problem: ReorderProblem, facts: DeviceFacts) -> None:
        for name, view in problem.views.items():
            is_single_scale = name == "src_scales" and view.takes_number
            require(name in ("src", "dst") or is_single_scale, f"it does not apply {name}")
        for post_op in problem.post_ops:
            require(isinstance(post_op, Eltwise), f"it does not apply {post_op}")
        self._concat_kernel(facts).check(_as_concat(problem), facts)

    def launches(self, problem: ReorderProblem, facts: DeviceFacts) -> Sequence[Launch]:
        return self._concat_kernel(facts).launches(_as_concat(problem), facts)

    def _concat_kernel(self, facts: DeviceFacts) -> Kernel[ConcatProblem]:
        return self._on_cpu if facts.kind == "cpu" else self._elsewhere


def _as_concat(problem: ReorderProblem) -> ConcatProblem:
    axis = innermost_axis(problem.dst)
    require(innermost_axis(problem.src) == axis, f"axis {axis} is innermost in dst, but not in src")
    return ConcatProblem(
        views=problem.views, post_ops=problem.post_ops, axis=axis, starts=FrozenMap({"src": 0})
    )
