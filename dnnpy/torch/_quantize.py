"""`dnnpy.checkpoints.quantize` in torch's operators, on the weight's own device."""

from typing import Any

import ml_dtypes
import numpy as np
import torch

from .. import DType, InvalidArguments, checkpoints
from ._weights import SCALES, TORCH_TYPES, VALUES, ZERO_POINTS, Weights, carrier, require_matrix

_ELEMENTS_AT_ONCE = {"cpu": 2**19, "cuda": 2**24}
"""Bounds the float64 temporaries: to the cache on the CPU, and to 128 MB on a GPU."""
_FINER_STEPS = (0.99, 0.98, 0.97, 0.96, 0.95)


def checked_type(dtype: Any, group_size: int | None) -> DType:
    """Refuses what the host's quantizer refuses."""
    return checkpoints.quantize(np.zeros((1, 1), np.float32), dtype, group_size).desc.dtype


def quantize(weight: torch.Tensor, dtype: Any, group_size: int | None) -> Weights:
    dtype = checked_type(dtype, group_size)
    require_matrix(weight)
    if not weight.numel():
        raise InvalidArguments(f"weight has shape {list(weight.shape)}: nothing to quantize")
    features = weight.shape[1]
    length = features if group_size is None or group_size == -1 else min(int(group_size), features)
    rows = max(1, _ELEMENTS_AT_ONCE[weight.device.type] // features)
    parts = [_quantize_rows(block, dtype, length) for block in weight.detach().split(rows)]
    values, scales, zero_points = map(torch.cat, zip(*parts, strict=True))
    if not scales.isfinite().all():
        raise InvalidArguments(
            f"weights must be finite and within reach of f16 scales, but the largest is "
            f"{weight.detach().abs().max().item():g}"
        )
    tensors = {VALUES: values, SCALES: scales}
    if dtype in (DType.u4, DType.u8):
        tensors[ZERO_POINTS] = zero_points
    return Weights(tensors, dict.fromkeys(tensors, dtype) | {SCALES: DType.f16}, length)


def _quantize_rows(rows: torch.Tensor, dtype: DType, length: int) -> tuple[torch.Tensor, ...]:
    limits, features = ml_dtypes.iinfo(dtype.numpy), rows.shape[1]
    block = rows.to(torch.float64, memory_format=torch.contiguous_format)
    if features % length:  # Every range includes 0, so these zeros change nothing.
        block = torch.nn.functional.pad(block, (0, -features % length))
    block = block.view(len(rows), -1, length)
    low, high = block.amin(2).clamp(max=0), block.amax(2).clamp(min=0)
    # By a plain number, CUDA would multiply with its rounded reciprocal.
    lowest, highest = block.new_full((), limits.min), block.new_full((), limits.max)
    if limits.min:
        needed = torch.maximum(low / lowest, high / highest)
    else:
        needed = high / highest - low / highest
    scales = _rounded_up(needed)
    if dtype.bits == 4:
        least = _squared_error(block, scales)
        for part in _FINER_STEPS:
            finer = _rounded_up(needed * part)
            first, last = (low / finer).round(), (high / finer).round()
            fits = (first >= -8) & (last <= 7) if limits.min else last - first <= 15
            error = _squared_error(block, finer).where(fits, torch.inf)
            scales, least = finer.where(error < least, scales), error.minimum(least)
    zeros = torch.zeros_like(low) if limits.min else (-low / scales).round()
    block = block.div_(scales[..., None]).round_().add_(zeros[..., None])
    codes, stored = block.clamp_(limits.min, limits.max).flatten(1), TORCH_TYPES[carrier(dtype)]
    return codes[:, :features].to(stored), scales.half(), zeros.to(stored)


def _rounded_up(needed: torch.Tensor) -> torch.Tensor:
    """To an f16. A scale that was rounded down would clip the largest weights of its group."""
    scales = torch.where(needed == 0, 1, needed).half()
    return (scales.view(torch.int16) + (scales.double() < needed)).view(torch.float16).double()


def _squared_error(block: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    steps = block / scales[..., None]
    return steps.sub_(steps.round()).square_().sum(2) * scales.square()
