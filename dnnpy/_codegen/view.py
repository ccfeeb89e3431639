"""A tensor as a kernel reads it: per axis, a stride (0 = broadcast) and a group size."""

from typing import Self

import attrs

from .._core.axes import Axis
from .._core.dtypes import DType
from .._core.extents import RUNTIME, Dims, ceil_div, product
from .._core.memory_desc import VECTOR_BITS, MemoryDesc, admits, layout_of
from .patches import Patches

TEMPORARY_PREFIX = "temp_"
"""A view whose argument starts with this lives in the scratchpad."""


@attrs.frozen(cache_hash=True)
class View:
    """Index `i` along an axis of `extents` reads `desc` at `i // group`, or 0 if its dim is 1."""

    argument: str
    """The name under which `execute` takes the memory."""
    desc: MemoryDesc
    extents: Dims
    groups: Dims
    written: bool = False
    is_parameter: bool = False
    """A scale, zero point or reduction: the only views whose groups may change in a fold."""
    takes_number: bool = False
    """A single value that the caller may give as a Python number. It then has no buffer."""
    aligned: bool = True
    """Its first element, and any RUNTIME stride, lie on a 16-byte boundary."""
    codebook: tuple[float, ...] = ()
    """If there is one, the elements are u4 indices into it."""
    patches: "tuple[Patches, View] | None" = None
    """For a convolution: where its elements lie in that other view. Padding has the offset -1."""

    @classmethod
    def of(
        cls,
        argument: str,
        desc: MemoryDesc,
        extents: Dims | None = None,
        groups: Dims | None = None,
        *,
        written: bool = False,
        is_parameter: bool = False,
        takes_number: bool = False,
    ) -> Self:
        return cls(
            argument,
            desc,
            desc.dims if extents is None else extents,
            groups or (1,) * len(desc.dims),
            written,
            is_parameter,
            takes_number and not written and all(extent == 1 for extent in desc.dims),
            desc.offset0 * desc.dtype.bits % VECTOR_BITS == 0 and _dense_strides_are_aligned(desc),
        )

    @property
    def dtype(self) -> DType:
        return self.desc.dtype

    @property
    def axes(self) -> tuple[Axis, ...]:
        return layout_of(self.desc).axes

    def varies(self, axis: int) -> bool:
        along = self.axes[axis]
        return along.extent != 1 and (along.stride != 0 or bool(along.blocks))

    @property
    def is_constant(self) -> bool:
        return not any(map(self.varies, range(len(self.extents))))

    def run(self, axis: int) -> int:
        """How many neighbours along `axis` read the same element."""
        return self.groups[axis] if self.varies(axis) else self.extents[axis]

    def stride(self, axis: int) -> int | None:
        """Elements between neighbours: 0 if it broadcasts, None if it is blocked or grouped."""
        if not self.varies(axis):
            return 0
        along = self.axes[axis]
        return None if along.blocks or self.groups[axis] > 1 else along.stride

    def is_contiguous(self, axis: int, width: int) -> bool:
        """Whether `width` neighbours, from a multiple of `width`, lie side by side."""
        along = self.axes[axis]
        if not self.varies(axis) or self.groups[axis] > 1:
            return False
        if along.blocks:
            return along.blocks[-1].stride == 1 and along.blocks[-1].size % width == 0
        return along.stride == 1

    def is_aligned(self, axis: int, width: int) -> bool:
        """Whether those runs also start on a multiple of their size, or of 16 bytes if less."""
        if not (self.aligned and self.is_contiguous(axis, width)):
            return False
        step = min(width, VECTOR_BITS // self.dtype.bits)
        strides = [d.stride for a in self.axes if a.extent != 1 for d in a.digits]
        strides.remove(1)
        return all(stride == RUNTIME or stride % step == 0 for stride in strides)

    def admits(self, actual: "View") -> bool:
        """Whether code generated for this view reads `actual`, which has no RUNTIME, rightly."""
        if not admits(self.desc, actual.desc):
            return False
        for axis, (extent, group) in enumerate(zip(actual.extents, self.groups, strict=True)):
            dim = actual.desc.dims[axis]
            if self.desc.dims[axis] != 1 and dim != ceil_div(extent, group):
                return False
            if dim != 1 and actual.groups[axis] != group:
                return False
        return True

    def aligned_like(self, actual: "View") -> "View":
        strides_are_aligned = all(
            theirs.stride * self.dtype.bits % VECTOR_BITS == 0
            for mine, theirs in zip(self.axes, actual.axes, strict=True)
            if mine.stride == RUNTIME and theirs.extent > 1
        )
        if self.aligned and not (actual.aligned and strides_are_aligned):
            return attrs.evolve(self, aligned=False)
        return self


def _dense_strides_are_aligned(desc: MemoryDesc) -> bool:
    """The guess for RUNTIME strides, which each call checks: what a dense tensor would have."""
    if RUNTIME not in desc.strides:
        return True
    known = [
        axis.stride if axis.extent == RUNTIME else product((axis.stride, axis.extent))
        for axis in layout_of(desc).axes
        if axis.stride != RUNTIME
    ]
    return max(known, default=1) * desc.dtype.bits % VECTOR_BITS == 0
