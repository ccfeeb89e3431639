"""Joins a layer's channel and spatial axes into one feature axis, and parts them again.

No data moves: axes that are not consecutive in memory become one blocked axis.
"""

import functools
from collections.abc import Iterable, Sequence

import attrs

from ..._codegen.view import View
from ..._core.axes import UNIT, Axis, LayoutError, merge, split
from ..._core.errors import Unimplemented
from ..._core.extents import RUNTIME, Dims, is_multiple, product
from ..._core.memory_desc import MemoryDesc, layout_of, with_axes
from ..._core.tags import Block, block_size


def feature_order(leaders: Sequence[View], followers: Iterable[View]) -> Dims:
    """Axes 1 and up, outermost first, as the first leader with a layout stores them.

    Any order gives the same sums; this one leaves that tensor, and all like it, plain.
    """
    axes = range(1, len(leaders[0].extents))
    # Channels come last by default, since they are likeliest to hold a kernel's whole blocks.
    order = [*axes[1:], 1]
    if leader := next((view for view in leaders if not view.desc.is_any), None):
        order = sorted(axes, key=lambda axis: -leader.axes[axis].stride)
    ragged = {a: v for v in (*leaders, *followers) for a in axes if _is_ragged(v, a)}
    if len(ragged) > 1:
        places = " and ".join(f"axis {axis} of {view.argument}" for axis, view in ragged.items())
        raise Unimplemented(
            f"{places} end inside a block or group; only one of the channel and spatial axes may"
        )
    return (*ragged, *(axis for axis in order if axis not in ragged))


def _is_ragged(view: View, axis: int) -> bool:
    along = view.axes[axis]
    if along.extent == 1:
        return view.written and along.padded != 1
    return not (
        is_multiple(along.extent, block_size(along.blocks))
        and is_multiple(view.extents[axis], view.groups[axis])
    )


def joined(view: View, order: Dims) -> View:
    """`view` with the adjacent axes in `order`, outermost first, as one axis."""
    if len(order) == 1:
        return view
    first, end = min(order), max(order) + 1
    extent = product(view.extents[first:end])
    moving, group = list(order), 1
    while moving and view.is_parameter and not view.varies(moving[-1]):
        group = product((group, view.extents[moving.pop()]))
    if extent == 0 or view.desc.is_any:
        along, group = _plain_axis(product(view.desc.dims[first:end])), 1
    elif not moving or product(view.desc.padded_dims[first:end]) == 1:
        along, group = UNIT, 1
    else:
        last = view.axes[moving[-1]] if view.is_parameter else _ungrouped(view, moving[-1])
        parts = [*(_ungrouped(view, axis) for axis in moving[:-1]), last]
        group = product((group, view.groups[moving[-1]]))
        try:
            if group == RUNTIME:
                raise LayoutError("it repeats along a RUNTIME extent")
            along = _merged(parts, keeps_padding=view.written)
        except LayoutError as error:
            raise Unimplemented(
                f"{view.argument} is {view.desc}, whose axes {first} to {end - 1} cannot be read "
                f"as one: {error}"
            ) from None
    return attrs.evolve(
        view,
        desc=with_axes(view.desc, (*view.axes[:first], along, *view.axes[end:])),
        extents=(*view.extents[:first], extent, *view.extents[end:]),
        groups=(*view.groups[:first], group, *view.groups[end:]),
    )


def _plain_axis(extent: int) -> Axis:
    return Axis(extent, extent, 1)


def _ungrouped(view: View, axis: int) -> Axis:
    """The axis at its full extent: repeats of one element are steps of stride 0."""
    along, extent, group = view.axes[axis], view.extents[axis], view.groups[axis]
    if along.extent == extent:
        return along
    if along.extent == 1:
        return Axis(extent, extent, 0)
    return Axis(extent, along.padded * group, along.stride, (*along.blocks, Block(group, 0)))


def _merged(parts: Sequence[Axis], keeps_padding: bool) -> Axis:
    outer = parts[0]
    if not keeps_padding or outer.padded == outer.extent:
        return functools.reduce(merge, parts)
    # An output's padding must be zeroed, which is done for blocked axes only.
    whole = functools.reduce(merge, parts[1:], outer._replace(extent=outer.padded))
    extent = product(part.extent for part in parts)
    return whole._replace(extent=extent, blocks=whole.blocks or (Block(1, whole.stride),))


def parted(desc: MemoryDesc, dims: Dims, order: Dims) -> MemoryDesc:
    """Undoes `joined` for a tensor with `dims`. Raises LayoutError if a block spans two axes."""
    first = min(order)
    rest, axes = layout_of(desc).axes[first], {}
    for position in reversed(range(1, len(order))):
        outer_extent = product(dims[axis] for axis in order[:position])
        rest, axes[order[position]] = split_axis(rest, outer_extent, dims[order[position]])
    axes[order[0]] = rest
    middle = (axes[axis] for axis in sorted(order))
    return with_axes(
        desc, (*layout_of(desc).axes[:first], *middle, *layout_of(desc).axes[first + 1 :])
    )


def split_axis(axis: Axis, outer_extent: int, inner_extent: int) -> tuple[Axis, Axis]:
    block = block_size(axis.blocks)
    if block == 1 or 1 in (outer_extent, inner_extent) or inner_extent % block:
        return split(axis, outer_extent, inner_extent)
    return (
        Axis(outer_extent, outer_extent, inner_extent // block * axis.stride),
        Axis(inner_extent, inner_extent, axis.stride, axis.blocks),
    )


def swapped(desc: MemoryDesc) -> MemoryDesc:
    """The last two axes, exchanged."""
    if desc.is_any:
        return MemoryDesc((*desc.dims[:-2], desc.dims[-1], desc.dims[-2]), desc.dtype, "any")
    return with_axes(
        desc, (*layout_of(desc).axes[:-2], layout_of(desc).axes[-1], layout_of(desc).axes[-2])
    )


def transposed(view: View) -> View:
    return attrs.evolve(
        view, desc=swapped(view.desc), extents=view.extents[::-1], groups=view.groups[::-1]
    )


def broadcast(view: View, leading: Dims) -> View:
    """`view` with more axes in front, along which it repeats."""
    return attrs.evolve(
        view,
        desc=with_axes(view.desc, (*[UNIT] * len(leading), *view.axes)),
        extents=(*leading, *view.extents),
        groups=(*[1] * len(leading), *view.groups),
    )
