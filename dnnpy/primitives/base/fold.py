"""Folding: adjacent axes merge when every view reads the same offsets afterwards.

These are pure functions of a problem. A fold moves no data and changes no result.
"""

from collections.abc import Mapping
from typing import NamedTuple

import attrs

from ..._codegen.kernel import P
from ..._codegen.problem import MAX_INDEX, Problem
from ..._codegen.view import View
from ..._core.axes import UNIT, Axis, LayoutError, merge_plain, split
from ..._core.extents import RUNTIME, Dims, format_dims, is_multiple, product
from ..._core.memory_desc import MemoryDesc, layout_of, with_axes

Fold = Dims
"""The axes that merge with their next neighbour, innermost first."""


class Blocked(Exception):
    """A fold cannot be made, or cannot be undone."""

    def __init__(self, reasons: Mapping[str, str]) -> None:
        super().__init__("; ".join(f"{name} {reason}" for name, reason in reasons.items()))
        self.reasons = reasons
        """By the name of each view that stops it."""


class Choice(NamedTuple):
    fold: Fold
    refusals: tuple[str, ...]


def choose_fold(problem: Problem) -> Choice:
    """Merges all that can merge. Any part of a legal run is legal, so greed is best."""
    if problem.has_zero_extent:
        return Choice((), ())
    folded, fold, refusals = problem, [], []
    for axis in reversed(problem.mergeable_axes()):
        try:
            folded = merge(folded, axis)
            fold.append(axis)
        except Blocked as blocked:
            refusals.append(f"axes {axis} and {axis + 1} stay apart: {_culprits(problem, blocked)}")
    return Choice(tuple(fold), tuple(refusals))


def _culprits(problem: Problem, blocked: Blocked) -> str:
    """Names the tensors as the caller knows them, not as earlier merges have left them."""
    views = [(problem.views[name], reason) for name, reason in blocked.reasons.items()]
    lines = {view.argument: f"({format_dims(view.desc.dims)}): {reason}" for view, reason in views}
    return "; ".join(f"{argument} {line}" for argument, line in lines.items())


def apply_fold(problem: P, fold: Fold) -> P:
    for axis in fold:
        problem = merge(problem, axis)
    return problem


def unfold_layouts(problem: Problem, fold: Fold, folded: Problem) -> Mapping[str, MemoryDesc]:
    """The layouts that `folded` has for the `any` tensors of `problem`, at their own rank."""
    before = [apply_fold(problem, fold[:count]) for count in range(len(fold))]
    layouts = {}
    for name, view in problem.views.items():
        if view.desc.is_any:
            desc = folded.views[name].desc
            axes = list(layout_of(desc).axes)
            for axis, step in zip(reversed(fold), reversed(before), strict=True):
                try:
                    dims = step.views[name].desc.dims[axis : axis + 2]
                    axes[axis : axis + 1] = split(axes[axis], *dims)
                except LayoutError as error:
                    raise Blocked({name: f"was given layout {desc.tag}, and {error}"}) from None
            layouts[view.argument] = with_axes(desc, axes)
    return layouts


def merge(problem: P, axis: int) -> P:
    views, reasons = {}, {}
    for name, view in problem.views.items():
        try:
            merge_one = _drop_axis if problem.skips_axis(name, axis + 1) else merge_view
            views[name] = merge_one(view, axis)
        except LayoutError as error:
            reasons[name] = str(error)
    if reasons:
        raise Blocked(reasons)
    return problem.merged(axis, views)


def merge_view(view: View, axis: int) -> View:
    outer_extent, inner_extent = view.extents[axis : axis + 2]
    outer, inner = view.axes[axis : axis + 2]
    outer_group, inner_group = view.groups[axis : axis + 2]
    extent = product((outer_extent, inner_extent))
    if 1 in (outer_extent, inner_extent):
        group = inner_group if outer_extent == 1 else outer_group
        return _replace(view, axis, merge_plain(outer, inner), extent, group)
    if extent > MAX_INDEX:
        raise LayoutError(f"{extent} indices do not fit 32 bits")
    match view.varies(axis), view.varies(axis + 1):
        case False, False:
            is_full = (outer.extent, inner.extent) == (outer_extent, inner_extent)
            return _replace(view, axis, Axis(extent, extent, 0) if is_full else UNIT, extent, 1)
        case False, True:
            raise LayoutError("it varies along the inner axis and repeats along the outer")
        case True, False:
            if not view.is_parameter or inner_extent == RUNTIME:
                raise LayoutError("it varies along the outer axis and repeats along the inner")
            return _replace(view, axis, outer, extent, outer_group * inner_extent)
    if outer_group > 1 or not is_multiple(inner_extent, inner_group):
        raise LayoutError(
            f"groups of {outer_group}x{inner_group} do not tile {outer_extent!r}x{inner_extent!r}"
        )
    return _replace(view, axis, merge_plain(outer, inner), extent, inner_group)


def _drop_axis(view: View, axis: int) -> View:
    """For a view that lacks the inner axis, as weights lack M."""
    if view.varies(axis):
        raise LayoutError(f"it varies along batch axis {axis}")
    return _replace(view, axis, view.axes[axis + 1], view.extents[axis + 1], view.groups[axis + 1])


def _replace(view: View, axis: int, merged: Axis, extent: int, group: int) -> View:
    return attrs.evolve(
        view,
        desc=with_axes(view.desc, (*view.axes[:axis], merged, *view.axes[axis + 2 :])),
        extents=(*view.extents[:axis], extent, *view.extents[axis + 2 :]),
        groups=(*view.groups[:axis], group, *view.groups[axis + 2 :]),
    )
