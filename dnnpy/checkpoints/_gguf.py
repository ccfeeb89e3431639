"""GGUF's blocks of 32 weights with the scale inline."""

from typing import Any

import numpy as np

from .. import DType, InvalidArguments
from ._checks import Array, finite, row_slices, supported, tensor
from ._weights import QuantizedWeights

_BLOCK = 32
_HEADER_AND_CODE_BYTES = {"Q4_0": (2, 16), "Q4_1": (4, 16), "Q8_0": (2, 32), "MXFP4": (1, 16)}
LAYER_TYPES = tuple(_HEADER_AND_CODE_BYTES)


def from_gguf(data: Array, tensor_type: Any, *, bias: Array | None = None) -> QuantizedWeights:
    """The bytes of a GGUF matrix, a row for each output. `tensor_type` is a name or gguf's enum."""
    kind = supported("tensor_type", getattr(tensor_type, "name", tensor_type), LAYER_TYPES)
    header_bytes, code_bytes = _HEADER_AND_CODE_BYTES[kind]
    block_bytes = header_bytes + code_bytes
    data = tensor("data", data, (np.uint8,), ("OC", f"IC/{_BLOCK}*{block_bytes}"))
    if data.shape[1] % block_bytes:
        raise InvalidArguments(
            f"data has rows of {data.shape[1]} bytes, but {kind} has blocks of {block_bytes}"
        )
    blocks = data.reshape(len(data), -1, block_bytes)
    header = blocks[..., :header_bytes].copy()
    codes: Array = np.empty((*blocks.shape[:2], _BLOCK), np.uint8)
    for rows in row_slices(len(codes), codes[0].size):
        stored = blocks[rows, :, header_bytes:]
        codes[rows] = stored if kind == "Q8_0" else np.concatenate((stored & 15, stored >> 4), 2)
    scales = header.view(DType.e8m0.numpy if kind == "MXFP4" else "<f2")[..., 0]
    zeros = None
    match kind:
        case "Q4_0":
            codes ^= 8  # q - 8, in four bits of two's complement.
            values = codes.view(DType.s4.numpy)
        case "Q4_1":
            values, scales, zeros = _offsets_as_zero_points(codes, header.view("<f2"))
        case "Q8_0":
            values = codes.view(np.int8)
        case _:
            values = codes.view(DType.f4_e2m1.numpy)
    values = values.reshape(len(data), -1)
    return QuantizedWeights(values, scales, zeros, group_size=_BLOCK, bias=bias)


def _offsets_as_zero_points(codes: Array, header: Array) -> tuple[Array, Array, Array]:
    """`d * q + m` is `d * (q + m / d)`. Where d is 0, it is `m * (1 - 0)`."""
    steps, offsets = finite("d", header[..., 0]), finite("m", header[..., 1])
    constant = steps == 0
    zeros = -offsets.astype(np.float32) / np.where(constant, 1, steps)
    np.copyto(codes, 1, where=constant[..., None])
    zeros[constant] = 0
    return codes.view(DType.u4.numpy), np.where(constant, offsets, steps), zeros
