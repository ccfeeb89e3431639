"""ONNX Runtime's MatMulNBits operator."""

import math
from typing import Any

import numpy as np

from .. import InvalidArguments
from ._checks import FLOATS, Array, ceil_div, count, tensor
from ._codes import field_width, from_codes, unpack
from ._weights import QuantizedWeights


def from_matmul_nbits(
    B: Array,
    scales: Array,
    zero_points: Array | None = None,
    g_idx: Array | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
) -> QuantizedWeights:
    """The constant inputs and the attributes of a `com.microsoft::MatMulNBits` node."""
    bits, features, outputs = field_width(bits), count("K", K), count("N", N)
    length = count("block_size", block_size)
    if length < 16 or length & length - 1:
        raise InvalidArguments(f"block_size={length} must be a power of two, at least 16")
    blocks = ceil_div(features, length)
    packed = _shaped("B", B, (np.uint8,), (outputs, blocks, length * bits // 8))
    scales = _shaped("scales", scales, FLOATS, (outputs, blocks))
    zeros = zero_points
    if isinstance(zeros, np.ndarray) and zeros.dtype == np.uint8:
        shape = (outputs, ceil_div(blocks * bits, 8))
        zeros = unpack(_shaped("zero_points", zeros, (np.uint8,), shape), bits)[:, :blocks]
    elif zeros is not None:
        zeros = _shaped("zero_points", zeros, (np.uint8, *FLOATS), (outputs, blocks))
    if isinstance(g_idx, np.ndarray) and g_idx.shape == (blocks * length,):
        g_idx = g_idx[:features]
    return from_codes(
        lambda rows: unpack(packed[rows].reshape(-1, packed[0].size), bits),
        features,
        scales,
        zeros,
        bits=bits,
        group_size=length,
        g_idx=g_idx,
        bias=bias,
    )


def _shaped(name: str, value: Array, dtypes: tuple[Any, ...], shape: tuple[int, ...]) -> Array:
    """Exporters also write these tensors flat."""
    flat_shapes = ((math.prod(shape),), (shape[0], math.prod(shape[1:])))
    if isinstance(value, np.ndarray) and value.shape in flat_shapes:
        value = value.reshape(shape)
    return tensor(name, value, dtypes, shape)
