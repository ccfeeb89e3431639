"""What dnnpy's own code needs to know of a descriptor's layout, each worked out once."""

import functools
import itertools
import math

from .axes import Axis
from .dtypes import DType
from .extents import RUNTIME


class Layout:
    """A MemoryDesc without its offset."""

    def __init__(self, dtype: DType, axes: tuple[Axis, ...], is_any: bool) -> None:
        self.dtype, self.axes, self.is_any = dtype, axes, is_any
        self.dims = tuple(axis.extent for axis in axes)

    @functools.cached_property
    def key(self) -> str:
        """All that equality compares; text, because a string caches its hash."""
        layout = [(axis.padded, *itertools.chain(*axis.digits)) for axis in self.axes]
        return f"{self.dtype}{self.dims}{'any' if self.is_any else 0 in self.dims or layout}"

    @functools.cached_property
    def is_runtime(self) -> bool:
        return not all(axis.is_static for axis in self.axes)

    @functools.cached_property
    def is_blocked(self) -> bool:
        return any(axis.blocks for axis in self.axes)

    @functools.cached_property
    def is_padded(self) -> bool:
        return any(a.padded != a.extent or (a.blocks and a.extent == RUNTIME) for a in self.axes)

    @functools.cached_property
    def is_row_major(self) -> bool:
        """Whether its bytes are those of a C-ordered numpy array."""
        if self.dtype.bits < 8 or self.is_any or self.is_runtime:
            return False
        filled = 1
        for axis in reversed(self.axes):
            if axis.padded != axis.extent or axis.digits not in ((), ((axis.extent, filled),)):
                return 0 in self.dims
            filled *= axis.extent
        return True

    @functools.cached_property
    def is_dense(self) -> bool:
        """Whether the elements and their padding fill one run of memory, each place once."""
        if self.is_runtime:
            return False
        digits = sorted((d for axis in self.axes for d in axis.digits), key=lambda d: d.stride)
        filled = 1
        for size, stride in digits:
            if stride != filled:
                return 0 in self.dims
            filled *= size
        return filled == math.prod(axis.padded for axis in self.axes) or 0 in self.dims

    @functools.cached_property
    def overlaps(self) -> bool:
        """Whether one axis reaches into the next one's step. A stride of 0 does not count."""
        plain = (axis for axis in self.axes if not axis.blocks and 0 not in self.dims)
        moving = sorted((a.stride, a.extent) for a in plain if a.stride > 0 and a.extent > 1)
        pairs = itertools.pairwise(moving)
        return any(outer < stride * extent for (stride, extent), (outer, _) in pairs)

    @functools.cached_property
    def span(self) -> int:
        """Elements from the first one to the last, padding included."""
        return 0 if 0 in self.dims else 1 + sum(axis.reach for axis in self.axes)
