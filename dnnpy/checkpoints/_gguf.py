"""GGUF's blocks of 32 or 256 weights, each with its scales inline."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import DType, InvalidArguments
from ._checks import Array, row_slices, supported, tensor
from ._weights import QuantizedWeights

_U4, _S4, _E2M1 = DType.u4.numpy, DType.s4.numpy, DType.f4_e2m1.numpy
_SUPER_BLOCK = 256
_IQ4_CODEBOOK = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

_Arrays = dict[str, Array]
"""Those of a QuantizedWeights, with a row for each block."""


def _fields(octets: Array, bits: int, run: int) -> Array:
    """Each `run` bytes give their lowest fields of `bits`, then their next ones, and so on."""
    runs = octets.reshape(len(octets), -1, 1, run)
    fields = runs >> np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields &= (1 << bits) - 1
    return np.reshape(fields, (len(octets), -1))


def _half(blocks: Array, start: int) -> Array:
    return blocks[:, start : start + 2].copy().view("<f2")


def _signed(codes: Array, middle: int) -> Array:
    return codes.view(np.int8) - np.int8(middle)


def _five_bits(blocks: Array) -> Array:
    """Of Q5_0 and Q5_1, whose blocks end alike."""
    codes: Array = _fields(blocks[:, -16:], 4, 16) | _fields(blocks[:, -20:-16], 1, 1) << 4
    return codes


def _q4_0(blocks: Array) -> _Arrays:
    return {"values": (_fields(blocks[:, 2:], 4, 16) ^ 8).view(_S4), "scales": _half(blocks, 0)}


def _q4_1(blocks: Array) -> _Arrays:
    """`d * q + m` is `d * (q + m / d)`, which every kernel takes. Where d is 0, it is `m * 1`."""
    codes, steps, mins = _fields(blocks[:, 4:], 4, 16), _half(blocks, 0), _half(blocks, 2)
    constant = steps == 0
    with np.errstate(invalid="ignore"):
        zeros = np.where(constant, 0, -mins.astype(np.float32) / np.where(constant, 1, steps))
    np.copyto(codes, 1, where=constant)
    scales = np.where(constant, mins, steps)
    return {"values": codes.view(_U4), "scales": scales, "zero_points": zeros}


def _q5_0(blocks: Array) -> _Arrays:
    return {"values": _signed(_five_bits(blocks), 16), "scales": _half(blocks, 0)}


def _q5_1(blocks: Array) -> _Arrays:
    return {"values": _five_bits(blocks), "scales": _half(blocks, 0), "mins": _half(blocks, 2)}


def _q8_0(blocks: Array) -> _Arrays:
    return {"values": blocks[:, 2:].view(np.int8), "scales": _half(blocks, 0)}


def _mxfp4(blocks: Array) -> _Arrays:
    codes = _fields(blocks[:, 1:], 4, 16)
    return {"values": codes.view(_E2M1), "scales": blocks[:, :1].view(DType.e8m0.numpy)}


def _iq4_nl(blocks: Array) -> _Arrays:
    return {"values": _fields(blocks[:, 2:], 4, 16).view(_U4), "scales": _half(blocks, 0)}


def _iq4_xs(blocks: Array) -> _Arrays:
    scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    return {
        "values": _fields(blocks[:, 8:], 4, 16).view(_U4),
        "scales": _signed(scales, 32),
        "super_scales": _half(blocks, 0),
    }


def _q2_k(blocks: Array) -> _Arrays:
    return {
        "values": _fields(blocks[:, 16:80], 2, 32).view(_U4),
        "scales": (blocks[:, :16] & 15).view(_U4),
        "super_scales": _half(blocks, 80),
        "mins": (blocks[:, :16] >> 4).view(_U4),
        "super_mins": -_half(blocks, 82),
    }


def _q3_k(blocks: Array) -> _Arrays:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    scales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return {
        "values": (_signed(codes, 4) & 15).view(_S4),
        "scales": _signed(scales, 32),
        "super_scales": _half(blocks, 108),
    }


def _six_bit_parameters(blocks: Array) -> _Arrays:
    """Of Q4_K and Q5_K, whose blocks begin alike."""
    scales, mins, low = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    return {
        "scales": np.hstack((scales & 63, low & 15 | scales >> 6 << 4)),
        "super_scales": _half(blocks, 0),
        "mins": np.hstack((mins & 63, low >> 4 | mins >> 6 << 4)),
        "super_mins": -_half(blocks, 2),
    }


def _q4_k(blocks: Array) -> _Arrays:
    return {"values": _fields(blocks[:, 16:], 4, 32).view(_U4), **_six_bit_parameters(blocks)}


def _q5_k(blocks: Array) -> _Arrays:
    codes = _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4
    return {"values": codes, **_six_bit_parameters(blocks)}


def _q6_k(blocks: Array) -> _Arrays:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return {
        "values": _signed(codes, 32),
        "scales": blocks[:, 192:208].view(np.int8),
        "super_scales": _half(blocks, 208),
    }


class _BlockType(NamedTuple):
    nbytes: int
    decode: Callable[[Array], _Arrays]
    codebook: tuple[float, ...] | None = None


LAYER_TYPES = {
    "Q4_0": _BlockType(18, _q4_0),
    "Q4_1": _BlockType(20, _q4_1),
    "Q5_0": _BlockType(22, _q5_0),
    "Q5_1": _BlockType(24, _q5_1),
    "Q8_0": _BlockType(34, _q8_0),
    "Q2_K": _BlockType(84, _q2_k),
    "Q3_K": _BlockType(110, _q3_k),
    "Q4_K": _BlockType(144, _q4_k),
    "Q5_K": _BlockType(176, _q5_k),
    "Q6_K": _BlockType(210, _q6_k),
    "IQ4_NL": _BlockType(18, _iq4_nl, _IQ4_CODEBOOK),
    "IQ4_XS": _BlockType(136, _iq4_xs, _IQ4_CODEBOOK),
    "MXFP4": _BlockType(17, _mxfp4),
}


def from_gguf(data: Array, tensor_type: Any, *, bias: Array | None = None) -> QuantizedWeights:
    """The bytes of a GGUF matrix, a row for each output. `tensor_type` is a name or gguf's enum."""
    kind = supported("tensor_type", getattr(tensor_type, "name", tensor_type), LAYER_TYPES)
    block_bytes, decode, codebook = LAYER_TYPES[kind]
    data = tensor("data", data, (np.uint8,), ("OC", f"blocks*{block_bytes}"))
    if data.shape[1] % block_bytes:
        raise InvalidArguments(
            f"data has rows of {data.shape[1]} bytes, but {kind} has blocks of {block_bytes}"
        )
    outputs, blocks = len(data), data.shape[1] // block_bytes
    arrays: dict[str, Any] = {
        name: np.empty((outputs, blocks * part.size), part.dtype)
        for name, part in decode(data[:1, :block_bytes]).items()
    }
    for rows in row_slices(*arrays["values"].shape):
        for name, part in decode(data[rows].reshape(-1, block_bytes)).items():
            arrays[name][rows] = part.reshape(-1, arrays[name].shape[1])
    return QuantizedWeights(
        **arrays,
        group_size=arrays["values"].shape[1] // arrays["scales"].shape[1],
        super_group_size=_SUPER_BLOCK,
        codebook=codebook,
        bias=bias,
    )
