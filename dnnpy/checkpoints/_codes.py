"""From the unsigned bit fields that GPTQ, AWQ, compressed-tensors and ONNX store, to weights."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import DType, InvalidArguments, Unimplemented
from ._checks import Array, ceil_div, count, row_slices, tensor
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
    fields = np.empty((*octets.shape, 8 // bits), np.uint8)
    for index in range(8 // bits):
        np.right_shift(octets, index * bits, out=fields[..., index])
    fields &= (1 << bits) - 1
    return fields.reshape(*words.shape[:-1], octets.shape[-1] * 8 // bits)


def from_codes(
    read_codes: Callable[[slice], Array],
    features: int,
    scales: Array,
    zeros: Array | None,
    *,
    bits: int,
    group_size: int,
    g_idx: Array | None,
    bias: Array | None,
) -> QuantizedWeights:
    """`read_codes` unpacks some rows of [OC, IC]; any columns past `features` are padding.

    Absent `zeros` are the middle code; float ones are kept as they are.
    """
    middle, width = 1 << bits - 1, max(bits, 4)
    if zeros is not None and (zeros == middle).all():
        zeros = None  # Signed values say the same, and the kernel reads less.
    order, fillers = None, np.empty(0, np.intp)
    if g_idx is not None:
        g_idx = _checked_groups(g_idx, features, scales.shape[1])
        group_size, groups, order, is_filler = _contiguous_groups(g_idx, group_size)
        if not np.array_equal(groups, np.arange(scales.shape[1])):
            scales, zeros = scales[:, groups], None if zeros is None else zeros[:, groups]
        fillers = np.flatnonzero(is_filler)
        if fillers.size and zeros is not None and zeros.dtype != np.uint8:
            raise Unimplemented("g_idx has uneven groups, which need integer zero points")
        if np.array_equal(order, np.arange(features)):
            order = None
    values = np.empty((len(scales), features if order is None else len(order)), np.uint8)
    for rows in row_slices(*values.shape):
        part, codes = values[rows], read_codes(rows)
        part[:] = codes[:, :features] if order is None else codes.take(order, axis=1)
        # A code that equals its zero point is a weight of 0.
        part[:, fillers] = middle if zeros is None else zeros[rows, fillers // group_size]
        if zeros is None:
            part -= middle
            part &= (1 << width) - 1
    dtype = DType(f"{'s' if zeros is None else 'u'}{width}").numpy
    if zeros is not None and zeros.dtype == np.uint8:
        zeros = zeros.astype(dtype)
    return QuantizedWeights(
        values.view(dtype), scales, zeros, group_size=group_size, bias=bias, input_order=order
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
