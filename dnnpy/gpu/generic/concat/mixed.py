"""Concat of sources whose layouts differ from dst's: a launch for each, transposed if need be."""

import contextlib
from collections.abc import Callable, Sequence

import attrs

from ...._codegen.concat_lines import MAX_PROGRAMS
from ...._codegen.concat_problem import ConcatProblem
from ...._codegen.kernel import Kernel, Launch, Refusal, require
from ...._codegen.problem import ReorderProblem
from ...._codegen.view import View
from ...._core.axes import LayoutError, merge_plain
from ...._core.device_facts import DeviceFacts
from ...._core.frozen_map import FrozenMap
from ...._core.memory_desc import MemoryDesc, with_axes
from ..reorder.transpose import transpose_launch, transposed_axes


class ConcatMixed(Kernel[ConcatProblem]):
    name = "generic:concat:mixed"

    def __init__(self, copies: Sequence[Kernel[ConcatProblem]]) -> None:
        """`copies` are the kernels to try, best first, on a source that needs no transpose."""
        self._copies = copies

    def check(self, problem: ConcatProblem, facts: DeviceFacts) -> None:
        count = len(problem.starts)
        require(count <= MAX_PROGRAMS, f"{count} sources would take a program each")
        parts = [_alone(problem, name) for name in problem.starts]
        transposed = [part for part in parts if not self._copy_for(part, facts)]
        require(transposed, "no source needs a transpose")
        for part in transposed:
            transposed_axes(_as_reorder(part)[0])

    def drawback(self, problem: ConcatProblem, facts: DeviceFacts) -> str | None:
        return "each source takes a launch of its own"

    def launches(self, problem: ConcatProblem, facts: DeviceFacts) -> list[Launch]:
        launches: list[Launch] = []
        for name, start in problem.starts.items():
            part = _alone(problem, name)
            if kernel := self._copy_for(part, facts):
                launches += kernel.launches(part, facts)
                continue
            reorder, axis = _as_reorder(part)
            extents = reorder.src.extents
            starts = tuple(start * (a == axis) for a in range(len(extents)))
            ends = tuple(first + extent for first, extent in zip(starts, extents, strict=True))
            launches.append(_sized_for(reorder, transpose_launch(reorder, facts, starts, ends)))
        return launches

    def _copy_for(self, part: ConcatProblem, facts: DeviceFacts) -> Kernel[ConcatProblem] | None:
        for kernel in self._copies:
            with contextlib.suppress(Refusal):
                kernel.check(part, facts)
                return kernel
        return None


def _sized_for(reorder: ReorderProblem, launch: Launch) -> Launch:
    """A call would give it the concat, whose views have other names and axes."""

    def constant(getter: Callable[[ReorderProblem], int]) -> Callable[[object], int]:
        return lambda _: getter(reorder)

    return attrs.evolve(launch, values=[*map(constant, launch.values)])


def _alone(problem: ConcatProblem, name: str) -> ConcatProblem:
    """One source, and dst without the padding along the axis, which a later launch zeroes."""
    views = {n: v for n, v in problem.views.items() if n in (name, f"{name}_scales")}
    axes = list(problem.dst.axes)
    axes[problem.axis] = axes[problem.axis]._replace(padded=axes[problem.axis].extent)
    views["dst"] = _redescribed(problem.dst, with_axes(problem.dst.desc, axes))
    return attrs.evolve(problem.with_views(views), starts=FrozenMap({name: problem.starts[name]}))


def _as_reorder(part: ConcatProblem) -> tuple[ReorderProblem, int]:
    """The one source and all of dst, with the other axes merged; and the concat axis after it."""
    (name,) = part.starts
    pair = {"src": part.views[name], "dst": part.dst}
    axes, axis = [list(view.axes) for view in pair.values()], part.axis
    for outer in reversed(range(len(part.dst.extents) - 1)):
        if axis not in (outer, outer + 1):
            with contextlib.suppress(LayoutError):
                merged = [merge_plain(*own[outer : outer + 2]) for own in axes]
                for own, one in zip(axes, merged, strict=True):
                    own[outer : outer + 2] = [one]
                axis -= outer < axis
    views = {
        role: _redescribed(view, with_axes(view.desc, own))
        for (role, view), own in zip(pair.items(), axes, strict=True)
    }
    if scale := part.views.get(f"{name}_scales"):
        views["src_scales"] = _redescribed(scale, MemoryDesc((1,) * len(axes[0]), scale.dtype))
    reorder = ReorderProblem(views=FrozenMap(views), post_ops=part.post_ops)
    require(not reorder.is_huge, f"the merged axes of {name} need 64-bit indices")
    return reorder, axis


def _redescribed(view: View, desc: MemoryDesc) -> View:
    return attrs.evolve(view, desc=desc, extents=desc.dims, groups=(1,) * len(desc.dims))
