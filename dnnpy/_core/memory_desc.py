"""The memory descriptor: a tensor's extents, type and layout."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import attrs

from .axes import Axis, LayoutError, reshape
from .dtypes import DType, as_dtype, byte_count
from .errors import InvalidArguments, Unimplemented
from .extents import RUNTIME, Dims, as_extents, as_integers, round_up
from .tags import AXIS_LETTERS, block_size, dense_layout, format_tag

MAX_RANK = len(AXIS_LETTERS)
VECTOR_BITS = 128
"""The widest access of any kernel. A tensor that starts on a multiple of it is aligned."""
_MAX_ELEMENTS = 2**59


@attrs.frozen(init=False, eq=False, repr=False, slots=False)
class MemoryDesc:
    """A tensor's logical `dims`, its `dtype`, and where each element lies.

    The layout is a `tag` (row-major when absent; `"any"` leaves it to the primitive) or explicit
    `strides`, in elements. Descriptors that address the same memory alike are equal.
    """

    dims: Dims
    dtype: DType
    offset0: int
    is_any: bool
    _axes: tuple[Axis, ...]

    def __init__(
        self,
        dims: Sequence[int],
        dtype: Any,
        tag: str | None = None,
        *,
        strides: Sequence[int] | None = None,
    ) -> None:
        extents = as_extents("dims", dims)
        if len(extents) > MAX_RANK:
            raise InvalidArguments(f"dims={extents} has rank {len(extents)}; the limit is 12")
        if not isinstance(tag, str | None):
            raise InvalidArguments(f"tag={tag!r} must be a string; strides go in strides=")
        if strides is not None:
            if tag is not None:
                raise InvalidArguments(f"tag={tag!r} and strides={strides!r}: give only one")
            strides = as_extents("strides", strides)
        vars(self).update(_fields(extents, as_dtype(dtype), tag, strides))

    @property
    def strides(self) -> Dims:
        """Per axis, the elements between its outermost steps."""
        return tuple(axis.stride for axis in self._axes)

    @property
    def padded_dims(self) -> Dims:
        """`dims` rounded up to whole blocks. The padding holds zeros."""
        return tuple(axis.padded for axis in self._axes)

    @property
    def tag(self) -> str:
        """The order of the axes and their blocks, in oneDNN's letters."""
        if self.is_any:
            return "any"
        return format_tag(self.dims, self.strides, [axis.blocks for axis in self._axes])

    @property
    def nbytes(self) -> int:
        """The size as oneDNN counts it: with trailing gaps, and without `offset0`."""
        if self.is_any or 0 in self.dims:
            return 0
        if self._is_runtime:
            return RUNTIME
        digits = [digit for axis in self._axes for digit in axis.digits]
        elements = max((size * stride for size, stride in digits), default=1)
        return byte_count(self.dtype, max(elements, self._span))

    def reshape(self, dims: Sequence[int]) -> "MemoryDesc":
        """The same memory under other dims. It is an error if data would have to move."""
        extents = as_extents("dims", dims)
        if self._is_runtime or RUNTIME in extents:
            raise InvalidArguments(f"cannot reshape {self} to {extents}: an extent is RUNTIME")
        if math.prod(extents) != math.prod(self.dims):
            raise InvalidArguments(f"cannot reshape {self} to {extents}: the counts differ")
        plain = MemoryDesc(extents, self.dtype, "any")
        if self.is_any:
            return plain
        try:
            return self._with_axes(reshape(self._axes, extents))
        except LayoutError as error:
            raise InvalidArguments(f"cannot reshape {self} to {extents}: {error}") from None

    def permute(self, permutation: Sequence[int]) -> "MemoryDesc":
        """Moves axis `i` to `permutation[i]`: the inverse of numpy's `transpose` argument."""
        order = as_integers("permutation", permutation)
        if sorted(order) != list(range(len(self.dims))):
            raise InvalidArguments(f"permutation={order} must hold each axis of {self} once")
        if self._is_runtime:
            raise InvalidArguments(f"cannot permute {self}: an extent or stride is RUNTIME")
        return self._with_axes([self._axes[order.index(axis)] for axis in range(len(order))])

    def submemory(self, dims: Sequence[int], offsets: Sequence[int]) -> "MemoryDesc":
        """The part of this tensor with extents `dims` that starts at `offsets`."""
        extents, starts = as_integers("dims", dims), as_integers("offsets", offsets)

        def request() -> str:
            return f"submemory dims={extents}, offsets={starts} of {self}"

        if self.is_any or self._is_runtime:
            raise InvalidArguments(f"{request()}: the layout must be known, not any or RUNTIME")
        if not len(extents) == len(starts) == len(self.dims):
            raise InvalidArguments(f"{request()}: give one extent and one offset per axis")
        axes, offset0 = [], self.offset0
        for index, (axis, extent, start) in enumerate(
            zip(self._axes, extents, starts, strict=True)
        ):
            if extent < 0 or start < 0 or start + extent > axis.extent:
                raise InvalidArguments(f"{request()}: axis {index} is out of bounds")
            block = block_size(axis.blocks)
            at_end = start + extent == axis.extent
            if start % block or not (at_end or extent < block or extent % block == 0):
                raise Unimplemented(f"{request()}: axis {index} cuts through a block of {block}")
            padded = axis.padded - start if at_end and extent else extent
            axes.append((extent, padded, axis.stride, axis.blocks))
            offset0 += start // block * axis.stride
        part = MemoryDesc.__new__(MemoryDesc)
        vars(part).update(_fields_of_part(self.dtype, tuple(axes)), offset0=offset0)
        return part

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, MemoryDesc)
            and self._layout_key == other._layout_key
            and self.offset0 == other.offset0
        )

    def __hash__(self) -> int:
        return hash(self._layout_key) + self.offset0

    def __repr__(self) -> str:
        text = f"MemoryDesc({self.dims}, {self.dtype!r}"
        if self.is_any or self._is_dense or self._is_blocked:
            text += f", {self.tag!r}"
        if not (self.is_any or self._is_dense):
            text += f", strides={self.strides}"
        return text + (f", offset0={self.offset0})" if self.offset0 else ")")

    def _with_axes(
        self, axes: Sequence[Axis], dtype: DType | None = None, offset0: int | None = None
    ) -> "MemoryDesc":
        desc = MemoryDesc.__new__(MemoryDesc)
        desc.__attrs_init__(
            tuple(axis.extent for axis in axes),
            dtype or self.dtype,
            self.offset0 if offset0 is None else offset0,
            self.is_any,
            tuple(axes),
        )
        return desc

    def _with_dtype(self, dtype: DType) -> "MemoryDesc":
        return self._with_axes(self._axes, dtype)

    def _admits(self, given: "MemoryDesc") -> bool:
        """Whether `given` is this tensor, at any offset and with RUNTIME values filled in."""
        return self._layout_key == given._layout_key or (
            self.dtype == given.dtype
            and len(self.dims) == len(given.dims)
            and all(
                mine.admits(theirs, ignore_layout=0 in given.dims)
                for mine, theirs in zip(self._axes, given._axes, strict=True)
            )
        )

    @functools.cached_property
    def _layout_key(self) -> str:
        """All that equality compares but `offset0`; text, because a string caches its hash."""
        layout = [(axis.padded, *itertools.chain(*axis.digits)) for axis in self._axes]
        return f"{self.dtype}{self.dims}{'any' if self.is_any else 0 in self.dims or layout}"

    @functools.cached_property
    def _is_runtime(self) -> bool:
        return not all(axis.is_static for axis in self._axes)

    @property
    def _is_blocked(self) -> bool:
        return any(axis.blocks for axis in self._axes)

    @property
    def _is_padded(self) -> bool:
        return any(a.padded != a.extent or (a.blocks and a.extent == RUNTIME) for a in self._axes)

    @functools.cached_property
    def _is_row_major(self) -> bool:
        """Whether its bytes are those of a C-ordered numpy array."""
        return self.dtype.bits >= 8 and self._layout_key == _row_major_key(self.dims, self.dtype)

    @functools.cached_property
    def _is_dense(self) -> bool:
        """Whether the elements and their padding fill one run of memory, each place once."""
        if self._is_runtime:
            return False
        digits = sorted((d for axis in self._axes for d in axis.digits), key=lambda d: d.stride)
        filled = 1
        for size, stride in digits:
            if stride != filled:
                return 0 in self.dims
            filled *= size
        return filled == math.prod(self.padded_dims) or 0 in self.dims

    @functools.cached_property
    def _span(self) -> int:
        """Elements from the first one to the last, padding included."""
        return 0 if 0 in self.dims else 1 + sum(axis.reach for axis in self._axes)


@functools.lru_cache(maxsize=1024)
def _fields(dims: Dims, dtype: DType, tag: str | None, strides: Dims | None) -> dict[str, Any]:
    """Frameworks describe the same tensors at every step, so this is worked out only once."""
    if strides is None:
        outer, blocks = dense_layout(dims, None if tag == "any" else tag)
    else:
        _check_strides(dims, strides)
        outer, blocks = strides, ((),) * len(dims)
    axes = tuple(
        Axis(extent, round_up(extent, block_size(inner)) if inner else extent, stride, inner)
        for extent, stride, inner in zip(dims, outer, blocks, strict=True)
    )
    volume = math.prod(axis.padded for axis in axes if axis.padded > 0)
    reaches = [stride * max(size, 1) for axis in axes for size, stride in axis.digits]
    if max(volume, *reaches, *outer, 0) > _MAX_ELEMENTS:
        raise InvalidArguments(f"dims={dims} with strides {outer} spans over 2^59 elements")
    desc = MemoryDesc.__new__(MemoryDesc)
    desc.__attrs_init__(dims, dtype, 0, tag == "any", axes)
    return vars(desc) | {"_layout_key": desc._layout_key}


@functools.lru_cache(maxsize=1024)
def _row_major_key(dims: Dims, dtype: DType) -> str:
    return MemoryDesc(dims, dtype)._layout_key


@functools.lru_cache(maxsize=1024)
def _fields_of_part(dtype: DType, axes: tuple[tuple[Any, ...], ...]) -> dict[str, Any]:
    """A decode loop cuts the same shape from every layer, so this is worked out only once."""
    desc = MemoryDesc.__new__(MemoryDesc)
    dims = tuple(axis[0] for axis in axes)
    desc.__attrs_init__(dims, dtype, 0, False, tuple(map(Axis._make, axes)))
    return vars(desc) | {"_layout_key": desc._layout_key, "_span": desc._span, "_is_runtime": False}


def _check_strides(dims: Dims, steps: Dims) -> None:
    if len(steps) != len(dims):
        raise InvalidArguments(f"strides={steps} must have one entry for each of dims={dims}")
    moving = sorted((s, d) for s, d in zip(steps, dims, strict=True) if s > 0 and d > 1)
    for (stride, extent), (next_stride, _) in itertools.pairwise(moving):
        if next_stride < stride * extent and 0 not in dims:
            raise InvalidArguments(
                f"strides={steps} overlap for dims={dims}: {next_stride} is below "
                f"{stride} x {extent}"
            )


def require_desc(name: str, value: Any) -> MemoryDesc:
    if not isinstance(value, MemoryDesc):
        raise InvalidArguments(f"{name} must be a MemoryDesc, not {type(value).__name__}")
    return value
