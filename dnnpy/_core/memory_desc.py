"""The memory descriptor: a tensor's extents, type and layout."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import attrs

from .axes import Axis, LayoutError, reshape, reshape_runtime
from .dtypes import DType, as_dtype, byte_count
from .errors import InvalidArguments, Unimplemented
from .extents import RUNTIME, Dims, as_extents, as_integers, known_count, round_up
from .layout import Layout
from .tags import AXIS_LETTERS, block_size, dense_layout, format_tag

MAX_RANK = len(AXIS_LETTERS)
VECTOR_BITS = 128
"""The widest access of any kernel. A tensor that starts on a multiple of it is aligned."""
_MAX_ELEMENTS = 2**59


@attrs.frozen(init=False, eq=False, repr=False, slots=False)
class MemoryDesc:
    """A tensor's logical `dims`, its `dtype`, and where each element lies.

    The layout is a `tag` (row-major when absent; `"any"` leaves it to the primitive) or explicit
    `strides`, in elements. Descriptors that address the same memory alike are equal. An input's
    strides may overlap, as a sliding window's do.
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
        if self._layout.is_runtime:
            return RUNTIME
        digits = [digit for axis in self._axes for digit in axis.digits]
        elements = max((size * stride for size, stride in digits), default=1)
        return byte_count(self.dtype, max(elements, self._layout.span))

    def reshape(self, dims: Sequence[int]) -> "MemoryDesc":
        """The same memory under other dims. It is an error if data would have to move.

        RUNTIME extents may stay, merge or split; each call's memory must then fit the result.
        """
        extents = as_extents("dims", dims)
        if (RUNTIME in extents) != (RUNTIME in self.dims):
            raise InvalidArguments(
                f"cannot reshape {self} to {extents}: only one of them has a RUNTIME extent"
            )
        few, many = sorted(known_count(each) for each in (extents, self.dims))
        if few != many and not (RUNTIME in extents and few and many % few == 0):
            raise InvalidArguments(f"cannot reshape {self} to {extents}: the counts differ")
        plain = MemoryDesc(extents, self.dtype, "any")
        if self.is_any:
            return plain
        try:
            regroup = reshape_runtime if self._layout.is_runtime else reshape
            return with_axes(self, regroup(self._axes, extents))
        except LayoutError as error:
            raise InvalidArguments(f"cannot reshape {self} to {extents}: {error}") from None

    def permute(self, permutation: Sequence[int]) -> "MemoryDesc":
        """Moves axis `i` to `permutation[i]`: the inverse of numpy's `transpose` argument."""
        order = as_integers("permutation", permutation)
        if sorted(order) != list(range(len(self.dims))):
            raise InvalidArguments(f"permutation={order} must hold each axis of {self} once")
        return with_axes(self, [self._axes[order.index(axis)] for axis in range(len(order))])

    def submemory(self, dims: Sequence[int], offsets: Sequence[int]) -> "MemoryDesc":
        """The part of this tensor with extents `dims` that starts at `offsets`."""
        extents, starts = as_integers("dims", dims), as_integers("offsets", offsets)

        def request() -> str:
            return f"submemory dims={extents}, offsets={starts} of {self}"

        if self.is_any or self._layout.is_runtime:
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
            and self._layout.key == other._layout.key
            and self.offset0 == other.offset0
        )

    def __hash__(self) -> int:
        return hash(self._layout.key) + self.offset0

    def __repr__(self) -> str:
        text = f"MemoryDesc({self.dims}, {self.dtype!r}"
        if self.is_any or self._layout.is_dense or self._layout.is_blocked:
            text += f", {self.tag!r}"
        if not (self.is_any or self._layout.is_dense):
            text += f", strides={self.strides}"
        return text + (f", offset0={self.offset0})" if self.offset0 else ")")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_layout"}

    @functools.cached_property
    def _layout(self) -> Layout:
        return Layout(self.dtype, self._axes, self.is_any)


def layout_of(desc: MemoryDesc) -> Layout:
    return desc._layout


def with_axes(
    desc: MemoryDesc, axes: Sequence[Axis], dtype: DType | None = None, offset0: int | None = None
) -> MemoryDesc:
    other = MemoryDesc.__new__(MemoryDesc)
    other.__attrs_init__(
        tuple(axis.extent for axis in axes),
        dtype or desc.dtype,
        desc.offset0 if offset0 is None else offset0,
        desc.is_any,
        tuple(axes),
    )
    return other


def with_dtype(desc: MemoryDesc, dtype: DType) -> MemoryDesc:
    return with_axes(desc, desc._axes, dtype)


def admits(desc: MemoryDesc, given: MemoryDesc) -> bool:
    """Whether `given` is the tensor `desc`, at any offset and with RUNTIME values filled in."""
    return desc._layout.key == given._layout.key or (
        desc.dtype == given.dtype
        and len(desc.dims) == len(given.dims)
        and all(
            mine.admits(theirs, ignore_layout=0 in given.dims)
            for mine, theirs in zip(desc._axes, given._axes, strict=True)
        )
    )


@functools.lru_cache(maxsize=1024)
def _fields(dims: Dims, dtype: DType, tag: str | None, strides: Dims | None) -> dict[str, Any]:
    """Frameworks describe the same tensors at every step, so this is worked out only once."""
    if strides is None:
        outer, blocks = dense_layout(dims, None if tag == "any" else tag)
    else:
        if len(strides) != len(dims):
            raise InvalidArguments(f"strides={strides} must have one entry for each of dims={dims}")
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
    return vars(desc) | {"_layout": desc._layout}


@functools.lru_cache(maxsize=1024)
def _fields_of_part(dtype: DType, axes: tuple[tuple[Any, ...], ...]) -> dict[str, Any]:
    """A decode loop cuts the same shape from every layer, so this is worked out only once."""
    desc = MemoryDesc.__new__(MemoryDesc)
    dims = tuple(axis[0] for axis in axes)
    desc.__attrs_init__(dims, dtype, 0, False, tuple(map(Axis._make, axes)))
    return vars(desc) | {"_layout": desc._layout}


def require_desc(name: str, value: Any) -> MemoryDesc:
    if not isinstance(value, MemoryDesc):
        raise InvalidArguments(f"{name} must be a MemoryDesc, not {type(value).__name__}")
    return value
