"""Lets small problems of different shapes share a program, by passing their sizes with the call.

A kernel still chooses its tiles, and its vector accesses, by the real shape. Only the constants in
its text come from the problem that `generalized` returns.
"""

import math

import attrs

from .._core.extents import RUNTIME
from .._core.memory_desc import layout_of, with_axes
from .kernel import P
from .view import View

_MOST_ELEMENTS = 2**23
"""Larger tensors repay a program in which every division is by a constant."""
_MOST_VIEWS, _MOST_AXES = 8, 32
"""Over all views. Each axis adds up to three arguments, and OpenCL promises room for 128."""


def generalized(problem: P) -> P | None:
    """The problem with RUNTIME for each size that comes with the call, if it shares programs."""
    # Not cached: equal descriptors may differ in their blocks, and so in what their strides mean.
    views = problem.views
    fixed = {name: problem.fixed_axes(name) for name in views}
    ranks = [len(view.extents) for view in views.values()]
    if len(ranks) > _MOST_VIEWS or sum(ranks) > _MOST_AXES or problem.has_zero_extent:
        return None
    general = {}
    for name, view in views.items():
        if (kept := fixed[name]) is None or layout_of(view.desc).is_runtime:
            return None
        free = {axis for axis in range(-len(view.extents), 0) if axis not in kept}
        if (
            RUNTIME in view.extents
            or (free and math.prod(view.desc.dims) > _MOST_ELEMENTS)
            or any(view.axes[axis].blocks for axis in free)
        ):
            return None
        general[name] = _without_sizes(view, {a for a in free if view.extents[a] != 1})
    return problem.with_views(general)


def _without_sizes(view: View, free: set[int]) -> View:
    """A stride changes with each free axis that lies inside it."""
    inside = min((view.axes[a].stride for a in free if view.varies(a)), default=math.inf)
    axes, extents = list(view.axes), list(view.extents)
    for index, axis in enumerate(view.axes, -len(axes)):
        if axis.stride > inside:
            axes[index] = axis._replace(stride=RUNTIME)
        if index in free:
            extents[index] = RUNTIME
    return attrs.evolve(view, desc=with_axes(view.desc, axes), extents=tuple(extents))
