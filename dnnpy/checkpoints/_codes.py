"""From the unsigned bit fields that GPTQ, AWQ, compressed-tensors and ONNX store, to weights."""

from typing import Any

import numpy as np

from .. import DType, InvalidArguments, Unimplemented
from ._checks import Array, ceil_div, count, tensor
from ._weights import QuantizedWeights

_FAST_GROUP = 32
"""The tensor-core kernels take groups that are a multiple of this."""


def field_width(bits: Any) -> int:
    width = count("bits", bits)
    if width not in (2, 4, 8):
        raise Unimplemented(f"bits={width} is not supported, only 2, 4, 8")
    return width


def unpack(words: Array, bits: int) -> Array:
    """The fields of each word along the last axis, lowest first, one to a byte."""
    octets = np.ascontiguousarray(words, words.dtype.newbyteorder("<")).view(np.uint8)
    fields = [octets >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).reshape(*words.shape[:-1], -1)


def from_codes(
    codes: Array,
    scales: Array,
    zeros: Array | None,
    *,
    bits: int,
    group_size: int,
    g_idx: Array | None,
    bias: Array | None,
) -> QuantizedWeights:
    """`codes` are [OC, IC]. Absent `zeros` are the middle code; float ones are kept as they are."""
    middle = 1 << bits - 1
    if zeros is not None and (zeros == middle).all():
        zeros = None  # Signed values say the same, and the kernel reads less.
    order = None
    if g_idx is not None:
        g_idx = _checked_groups(g_idx, codes.shape[1], scales.shape[1])
        group_size, groups, order, is_filler = _contiguous_groups(g_idx, group_size)
        scales, zeros = scales[:, groups], None if zeros is None else zeros[:, groups]
        codes = codes.take(order, axis=1)
        if is_filler.any():
            neutral = middle if zeros is None else _filler_codes(zeros, is_filler, group_size)
            codes[:, is_filler] = neutral
        if np.array_equal(order, np.arange(len(g_idx))):
            order = None
    dtype = DType(f"{'s' if zeros is None else 'u'}{max(bits, 4)}").numpy
    if zeros is None:
        codes = (codes - np.uint8(middle)).view(np.int8)
    elif zeros.dtype == np.uint8:
        zeros = zeros.astype(dtype)
    return QuantizedWeights(
        codes.astype(dtype), scales, zeros, group_size=group_size, bias=bias, input_order=order
    )


def _checked_groups(g_idx: Array, features: int, groups: int) -> Array:
    g_idx = tensor("g_idx", g_idx, (np.int32, np.int64), (features,))
    outside = np.flatnonzero((g_idx < 0) | (g_idx >= groups))
    if outside.size:
        raise InvalidArguments(
            f"g_idx[{outside[0]}] is {g_idx[outside[0]]}, but the scales have groups 0 to "
            f"{groups - 1}"
        )
    return g_idx


def _contiguous_groups(g_idx: Array, group_size: int) -> tuple[int, Array, Array, Array]:
    """Sorts the inputs by group. Uneven groups are cut into equal runs, topped up with fillers.

    Returns the new group size, each new group's old one, and for each new column its input and
    whether it is a filler.
    """
    by_group = np.argsort(g_idx, kind="stable")
    used, starts, sizes = np.unique(g_idx[by_group], return_index=True, return_counts=True)
    size = int(sizes.max())
    is_fast = size in (group_size, len(g_idx)) or size % _FAST_GROUP == 0
    if is_fast and (sizes[:-1] == size).all():
        return size, used, by_group, np.zeros(len(g_idx), bool)
    runs = [ceil_div(int(size), _FAST_GROUP) for size in sizes]
    owner = np.repeat(np.arange(len(used)), runs).repeat(_FAST_GROUP)
    place = np.concatenate([np.arange(run * _FAST_GROUP) for run in runs])
    # Fillers borrow the inputs that follow. One input repeated would pile up rounding errors.
    order = by_group.take(starts[owner] + place, mode="wrap")
    return _FAST_GROUP, used.repeat(runs), order, place >= sizes[owner]


def _filler_codes(zeros: Array, is_filler: Array, group_size: int) -> Array:
    """A code that equals its zero point is a weight of 0."""
    if zeros.dtype != np.uint8:
        raise Unimplemented("g_idx has uneven groups, which need integer zero points")
    return zeros[:, np.flatnonzero(is_filler) // group_size]
