"""A layer's tensors as compressed-tensors and GPTQ store them."""

import math

import torch

from .. import DType, Unimplemented
from ._weights import SCALES, VALUES, ZERO_POINTS, Weights, is_block_format

_SIGNED, _UNSIGNED = (DType.s4, DType.s8), (DType.u4, DType.u8)


def whole_groups(weights: Weights) -> Weights:
    """compressed-tensors has no partial last group, so smaller groups repeat the scales."""
    size = math.gcd(weights.group_size, weights.tensors[VALUES].shape[1])
    return weights if size == weights.group_size else weights.regrouped(size)


def compressed_tensors(weights: Weights) -> dict[str, torch.Tensor]:
    """Its "pack-quantized" format, for weights with whole groups and no input order."""
    codes, zeros, bits = _unsigned_codes(weights)
    tensors = {
        "weight_packed": _words(codes, bits),
        "weight_scale": weights.tensors[SCALES],
        "weight_shape": torch.tensor(codes.shape),
    }
    if weights.types[VALUES] in _UNSIGNED:
        tensors["weight_zero_point"] = _words(zeros.T, bits).T
    return tensors


def gptq_tensors(weights: Weights) -> dict[str, torch.Tensor]:
    """Version 2, since version 1 cannot store a zero point of 0."""
    codes, zeros, bits = _unsigned_codes(weights)
    groups = torch.arange(codes.shape[1], device=codes.device) // weights.group_size
    if (order := weights.input_order) is not None:
        if len(order) != order.max() + 1:
            raise Unimplemented("its groups are of uneven sizes, and were padded")
        codes, groups = codes[:, order.argsort()], groups[order.argsort()]
    return {
        "qweight": _words(codes, bits).T,
        "qzeros": _words(zeros.T, bits),
        "scales": weights.tensors[SCALES].T,
        "g_idx": groups.int(),
    }


def _unsigned_codes(weights: Weights) -> tuple[torch.Tensor, torch.Tensor, int]:
    if is_block_format(weights):
        raise Unimplemented("weights with super-scales, mins or a codebook fit no int32 format")
    codes, types = weights.tensors[VALUES], weights.types
    bits, kind = types[VALUES].bits, (types[VALUES], types.get(ZERO_POINTS))
    if kind[0] in _SIGNED and kind[1] is None:
        middle = torch.full_like(weights.tensors[SCALES], 2 ** (bits - 1), dtype=torch.uint8)
        return codes.view(torch.uint8) + 2 ** (bits - 1), middle, bits
    if kind[0] in _UNSIGNED and kind[1] == kind[0]:
        return codes, weights.tensors[ZERO_POINTS], bits
    raise Unimplemented(f"{kind[0]} weights with zero points of {kind[1]} fit no int32 format")


def _words(fields: torch.Tensor, bits: int) -> torch.Tensor:
    """Packs each row into int32 words, lowest field first."""
    fields = torch.nn.functional.pad(fields, (0, -fields.shape[1] % (32 // bits)))
    octets = fields if bits == 8 else fields[:, 0::2] | fields[:, 1::2] << 4
    return octets.flatten().view(torch.int32).view(len(fields), -1)
