"""Round-to-nearest quantization of float weights, with a search for each 4-bit scale."""

from typing import Any

import ml_dtypes
import numpy as np

from .. import DType, InvalidArguments, MemoryDesc
from ._checks import FLOATS, Array, ceil_div, finite, group_length, row_slices, tensor
from ._weights import QuantizedWeights

_FINER_STEPS = (0.99, 0.98, 0.97, 0.96, 0.95)
"""The scales to try, as parts of the one that spans a group. dnnpy.torch has the same."""


def quantize(
    weights: Array,
    dtype: Any = "u4",
    group_size: int | None = 128,
    *,
    bias: Array | None = None,
    scale_dtype: Any = "f16",
) -> QuantizedWeights:
    """Rounds float `weights` [OC, IC] to the nearest step: none moves by more than half a scale.

    u4 and u8 get zero points; s4 and s8 are symmetric. `group_size=None` is per output channel.
    """
    dtype = _one_of("dtype", dtype, ("u4", "s4", "u8", "s8"))
    scale_dtype = _one_of("scale_dtype", scale_dtype, ("f16", "bf16", "f32"))
    outputs, features = finite("weights", tensor("weights", weights, FLOATS, ("OC", "IC"))).shape
    length = group_length(group_size, features)
    groups = ceil_div(features, length)
    values = np.empty((outputs, features), dtype.numpy)
    scales = np.empty((outputs, groups), scale_dtype.numpy)
    zero_points = np.empty((outputs, groups), dtype.numpy)
    limits = ml_dtypes.iinfo(dtype.numpy)
    signed = limits.min < 0

    for rows in row_slices(outputs, features):
        # Every range includes 0, so padding the last group with zeros changes nothing.
        block = np.pad(weights[rows].astype(np.float64), ((0, 0), (0, -features % length)))
        block = block.reshape(len(block), groups, length)
        low, high = block.min(axis=2, initial=0), block.max(axis=2, initial=0)
        if signed:
            needed = np.maximum(low / limits.min, high / limits.max)
        else:
            needed = high / limits.max - low / limits.max
        scale = _rounded_up(needed, scale_dtype)
        if dtype.bits == 4:
            least = _squared_error(block, scale)
            for part in _FINER_STEPS:
                finer = _rounded_up(needed * part, scale_dtype)
                first, last = np.rint(low / finer), np.rint(high / finer)
                fits = (first >= -8) & (last <= 7) if signed else last - first <= 15
                error = np.where(fits, _squared_error(block, finer), np.inf)
                scale, least = np.where(error < least, finer, scale), np.minimum(error, least)
        scales[rows] = scale
        zero = np.zeros_like(low) if signed else np.rint(-low / scale)
        block /= scale[..., None]
        block = np.rint(block, out=block) + zero[..., None]
        block = block.clip(limits.min, limits.max, out=block).reshape(len(block), -1)
        values[rows], zero_points[rows] = block[:, :features].astype(np.int16), zero
    return QuantizedWeights(
        values, scales, None if signed else zero_points, group_size=length, bias=bias
    )


def _squared_error(block: Array, scales: Array) -> Array:
    """No weight is clipped, so it does not depend on the zero point."""
    steps = block / scales[..., None]
    steps -= np.rint(steps)
    return np.asarray(np.einsum("ijk,ijk->ij", steps, steps) * scales**2)


def _one_of(name: str, value: Any, allowed: tuple[str, ...]) -> DType:
    dtype = MemoryDesc((1,), value).dtype
    if dtype not in allowed:
        raise InvalidArguments(f"{name}={value!r} must be one of {', '.join(allowed)}")
    return dtype


def _rounded_up(needed: Array, dtype: DType) -> Array:
    """A scale that was rounded down would clip the largest weights of its group."""
    if needed.max() > float(ml_dtypes.finfo(dtype.numpy).max):
        raise InvalidArguments(
            f"the weights need a scale of {needed.max():g}, too large for scale_dtype={dtype!r}"
        )
    scales = np.where(needed > 0, needed, 1).astype(dtype.numpy)
    bits = scales.view(f"u{scales.itemsize}")
    bits += scales.astype(np.float64) < needed
    return scales.astype(np.float64)
