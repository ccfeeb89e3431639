"""One axis of a layout, as a mixed-radix number, and how axes merge and split."""

from collections.abc import Sequence
from typing import NamedTuple

from .extents import RUNTIME, Dims, ceil_div, known_count, product
from .tags import AxisBlocks, Block, block_size


class LayoutError(Exception):
    """The change of axes would move data."""


class Axis(NamedTuple):
    extent: int
    padded: int
    stride: int
    blocks: AxisBlocks = ()

    @property
    def digits(self) -> AxisBlocks:
        """Every digit of the index that can be non-zero, most significant first."""
        outer = ceil_div(self.padded, block_size(self.blocks)) if self.blocks else self.padded
        return self.blocks if outer == 1 else (Block(outer, self.stride), *self.blocks)

    @property
    def is_static(self) -> bool:
        return self.extent != RUNTIME and (self.stride != RUNTIME or self.extent == 1)

    @property
    def repeats(self) -> bool:
        """Whether several indices share one place."""
        return self.stride == 0 and self.extent > 1 and not self.blocks

    @property
    def reach(self) -> int:
        """The largest offset along this axis, padding included."""
        reach, remaining = 0, self.padded - 1
        for size, stride in reversed(self.blocks):
            reach += min(size - 1, remaining) * stride
            remaining //= size
        return reach + remaining * self.stride

    def admits(self, given: "Axis", ignore_layout: bool = False) -> bool:
        if self.extent not in (RUNTIME, given.extent):
            return False
        if ignore_layout or given.padded == self.padded == 1:
            return True
        single_step = given.padded <= block_size(given.blocks)
        return (
            self.blocks == given.blocks
            and self.padded in (RUNTIME, given.padded)
            and (single_step or self.stride in (RUNTIME, given.stride))
        )


UNIT = Axis(1, 1, 1)


def merge(outer: Axis, inner: Axis) -> Axis:
    """One axis that runs over both. Where they are not consecutive it comes out blocked.

    RUNTIME values are taken to be consecutive; the caller checks again at execution.
    """
    if outer.extent == 1:
        return inner
    if inner.extent == 1:
        return outer
    extent = product((outer.extent, inner.extent))
    if extent == 0:
        return Axis(0, 0, inner.stride)
    if inner.blocks and block_size(inner.digits) != inner.extent:
        raise LayoutError(f"the inner axis of extent {inner.extent} ends inside a block")
    digits: list[Block] = []
    for size, stride in (*outer.digits, *inner.digits):
        if digits and digits[-1].stride == product((size, stride)):
            size = product((size, digits.pop().size))
        digits.append(Block(size, stride))
    if any(RUNTIME in digit for digit in digits[1:]):
        raise LayoutError(_not_consecutive(outer, inner))
    return Axis(extent, product((outer.padded, inner.extent)), digits[0].stride, tuple(digits[1:]))


def merge_plain(outer: Axis, inner: Axis) -> Axis:
    """`merge`, for axes that are consecutive in memory and so stay one plain run."""
    if 1 not in (outer.padded, inner.padded):
        if outer.blocks or inner.blocks:
            raise LayoutError("a blocked axis cannot be merged")
        if 0 in (outer.extent, inner.extent):
            raise LayoutError("an extent of 0 cannot be merged")
        if 1 not in (outer.extent, inner.extent) and outer.stride != product(
            (inner.extent, inner.stride)
        ):
            raise LayoutError(_not_consecutive(outer, inner))
    return outer if inner.padded == 1 else inner if outer.padded == 1 else merge(outer, inner)


def split(axis: Axis, outer_extent: int, inner_extent: int) -> tuple[Axis, Axis]:
    """The two axes that `merge` would turn into `axis`."""
    if outer_extent == 1:
        steps = ceil_div(axis.padded, block_size(axis.blocks))
        return Axis(1, 1, product((steps, axis.stride))), axis
    if inner_extent == 1:
        return axis, Axis(1, 1, axis.stride)
    if axis.blocks:
        raise LayoutError("a blocked axis cannot be split")
    return (
        Axis(outer_extent, outer_extent, product((inner_extent or 1, axis.stride))),
        Axis(inner_extent, inner_extent, axis.stride),
    )


def reshape(axes: Sequence[Axis], dims: Dims) -> list[Axis]:
    """Regroups `axes` into `dims`, whose product is the same."""
    old = [axis for axis in axes if axis.padded != 1]
    new: list[Axis] = []
    position = 0
    while position < len(dims):
        if old and old[0].extent == dims[position]:
            new.append(old.pop(0))
            position += 1
        elif dims[position] == 1:
            new.append(UNIT)
            position += 1
        else:
            if not old:
                raise LayoutError("an extent of 0 cannot be split")
            run, parts = old.pop(0), [dims[position]]
            while run.extent != product(parts):
                rest = dims[position + len(parts) :]
                if 0 in (run.extent, *parts) or not (old if run.extent < product(parts) else rest):
                    raise LayoutError("an extent of 0 cannot be merged or split")
                if run.extent < product(parts):
                    run = merge_plain(run, old.pop(0))
                else:
                    parts.append(rest[0])
            for index in range(1, len(parts)):
                outer, run = split(run, parts[index - 1], product(parts[index:]))
                new.append(outer)
            new.append(run)
            position += len(parts)
    if old:
        raise LayoutError("an axis that is padded, or beside an extent of 0, cannot be dropped")
    return _with_natural_unit_strides(new)


def reshape_runtime(axes: Sequence[Axis], dims: Dims) -> list[Axis]:
    """`reshape`, tried with two sets of numbers for the RUNTIME values. What differs is RUNTIME."""
    try:
        first, second = (_reshape_sample(axes, dims, factor) for factor in (5, 7))
    except LayoutError:
        raise LayoutError("its axes are not known to be consecutive in memory") from None

    def merged(one: Axis, other: Axis) -> Axis:
        extent, padded, stride = (
            a if a == b else RUNTIME for a, b in zip(one[:3], other[:3], strict=True)
        )
        return Axis(extent, padded, stride, one.blocks)

    return list(map(merged, first, second))


def _reshape_sample(axes: Sequence[Axis], dims: Dims, factor: int) -> list[Axis]:
    """RUNTIME extents pair off in order if both sides have as many."""
    extent = factor ** len(dims) * known_count(dims) * product(block_size(a.blocks) for a in axes)
    sample = [a._replace(extent=extent, padded=extent) if a.extent == RUNTIME else a for a in axes]
    # A RUNTIME stride that no RUNTIME extent accounts for may leave a gap.
    gap = 1 if any(a.extent == RUNTIME and a.stride != RUNTIME for a in axes) else factor
    for index in reversed(range(len(axes))):
        if axes[index].stride == RUNTIME:
            spans = (size * stride for axis in sample for size, stride in axis.digits)
            sample[index], gap = sample[index]._replace(stride=gap * max([1, *spans])), 1
    is_paired = dims.count(RUNTIME) == sum(axis.extent == RUNTIME for axis in axes)
    new = [(extent if is_paired else factor) if dim == RUNTIME else dim for dim in dims]
    if RUNTIME in dims and 0 not in new:
        last = len(dims) - 1 - dims[::-1].index(RUNTIME)
        new[last] = product(axis.extent for axis in sample) * new[last] // product(new)
    return reshape(sample, tuple(new))


def _with_natural_unit_strides(axes: list[Axis]) -> list[Axis]:
    """Any stride serves an axis of extent 1; the row-major one gives the expected tag."""
    stride = 1
    for index in reversed(range(len(axes))):
        axis = axes[index]
        if axis.padded == 1:
            axes[index] = Axis(1, 1, stride)
        else:
            stride = axis.stride * ceil_div(axis.padded, block_size(axis.blocks))
    return axes


def _not_consecutive(outer: Axis, inner: Axis) -> str:
    return f"stride {outer.stride!r} is not {inner.extent!r} x {inner.stride!r}"
