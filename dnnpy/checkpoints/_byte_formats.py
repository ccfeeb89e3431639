"""The formats of safetensors files that store bytes: fp8, int8, NVFP4, MXFP4 and NF4."""

import json
import math
from typing import Any

import numpy as np

from .. import DType, InvalidArguments
from ._checks import FLOATS, Array, ceil_div, count, finite, reading, supported, tensor
from ._codes import unpack
from ._weights import FP8, QuantizedWeights

_MX_GROUP = 32
_E8M0 = DType.e8m0.numpy


def from_scaled_bytes(
    weight: Array,
    scale: Array,
    weight_zero_point: Array | None = None,
    *,
    scale_name: str,
    block: tuple[int, int | None] | None,
    bias: Array | None,
) -> QuantizedWeights:
    """fp8 or int8. A `block` is the outputs and inputs that share a scale; None means all."""
    outputs, features = tensor("weight", weight, (*FP8, np.int8), ("OC", "IC")).shape
    rows, columns = (block[0], block[1] or features) if block else (1, features)
    shape = ceil_div(outputs, rows), ceil_div(features, columns)

    def parameter(name: str, array: Array, dtypes: tuple[Any, ...]) -> Array:
        if block is None:
            return np.tile(_single(name, array, dtypes), shape)
        is_vector = shape[1] == 1 and array.shape == shape[:1]
        return tensor(name, array[:, None] if is_vector else array, dtypes, shape)

    zeros = weight_zero_point
    if zeros is not None:
        zeros = parameter("weight_zero_point", zeros, (np.int8,))
    if weight.dtype in FP8:
        finite("weight", weight)
    return QuantizedWeights(
        weight,
        finite(scale_name, parameter(scale_name, _exponents(scale), (*FLOATS, _E8M0))),
        zeros,
        group_size=columns,
        group_rows=rows,
        accumulation="relaxed" if weight.dtype in FP8 else "strict",
        bias=bias,
    )


def from_packed_fp4(
    weight_packed: Array,
    weight_scale: Array,
    weight_global_scale: Array | None = None,
    *,
    group_size: Any,
    bias: Array | None,
) -> QuantizedWeights:
    """compressed-tensors' NVFP4, whose global scale divides, or its MXFP4, which has none."""
    values = _fp4(tensor("weight_packed", weight_packed, (np.uint8,), ("OC", "IC/2")))
    shape = len(values), ceil_div(values.shape[1], count("group_size", group_size))
    dtypes = (_E8M0,) if weight_global_scale is None else (*FP8, *FLOATS)
    scales = finite("weight_scale", tensor("weight_scale", _exponents(weight_scale), dtypes, shape))
    factors = None
    if weight_global_scale is not None:
        divisor = _single("weight_global_scale", weight_global_scale, FLOATS)
        with np.errstate(all="ignore"):
            factor = 1 / finite("weight_global_scale", divisor).astype(np.float32)
        # One for each output, so that layers with different ones can be stacked.
        factors = np.tile(finite("1 / weight_global_scale", factor), (len(values), 1))
    return QuantizedWeights(values, scales, super_scales=factors, group_size=group_size, bias=bias)


def from_mxfp4_experts(
    name: str, blocks: Array, scales: Array, bias: Array | None
) -> QuantizedWeights:
    """gpt-oss's experts, one after another. Its tensors' names begin with `name`."""
    dims = ("experts", "OC", f"IC/{_MX_GROUP}", _MX_GROUP // 2)
    experts, outputs, groups, _ = tensor(f"{name}_blocks", blocks, (np.uint8,), dims).shape
    scales = tensor(f"{name}_scales", _exponents(scales), (_E8M0,), blocks.shape[:3])
    if bias is not None:
        bias = tensor(f"{name}_bias", bias, FLOATS, (experts, outputs)).ravel()
    return QuantizedWeights(
        _fp4(blocks.reshape(experts * outputs, -1)),
        finite(f"{name}_scales", scales).reshape(-1, groups),
        group_size=_MX_GROUP,
        bias=bias,
    )


def from_bitsandbytes(tensors: dict[str, Array], state_name: str) -> QuantizedWeights:
    """NF4 or FP4, by the names of a layer's tensors. The blocks run on from row to row."""

    def vector(name: str, dtype: Any, length: int) -> Array:
        if name not in tensors:
            raise InvalidArguments(f"it has no tensor {name!r}")
        return finite(name, tensor(name, tensors[name], (dtype,), (length,)))

    with reading(state_name):
        state = json.loads(tensors[state_name].tobytes())
        supported("quant_type", state["quant_type"], ("nf4", "fp4"))
        outputs, features = (count(f"{state_name}: shape", extent) for extent in state["shape"])
        block = count(f"{state_name}: blocksize", state["blocksize"])
        is_nested = "nested_blocksize" in state
        if is_nested:
            nested_block = count(f"{state_name}: nested_blocksize", state["nested_blocksize"])
            offset = np.float32(float(state["nested_offset"]))
    size = outputs * features
    octets, blocks = tensors["weight"].reshape(-1).view(np.uint8), ceil_div(size, block)
    if len(octets) != ceil_div(size, 2):
        raise InvalidArguments(
            f"weight has {len(octets)} bytes, but {state_name} gives it the shape {state['shape']}"
        )
    scales = vector("weight.absmax", np.uint8 if is_nested else np.float32, blocks)
    if is_nested:
        outer = vector("weight.nested_absmax", np.float32, ceil_div(blocks, nested_block))
        inner = vector("weight.nested_quant_map", np.float32, 256)[scales]
        scales = inner * outer[np.arange(blocks) // nested_block] + offset
    group = math.gcd(block, features)
    codes = unpack(octets << 4 | octets >> 4, 4)[:size]  # The first of a pair is the high half.
    return QuantizedWeights(
        codes.view(DType.u4.numpy).reshape(outputs, features),
        scales[np.arange(0, size, group) // block].reshape(outputs, -1),
        group_size=group,
        codebook=vector("weight.quant_map", np.float32, 16),
        bias=tensors.get("bias"),
    )


def _single(name: str, array: Array, dtypes: tuple[Any, ...]) -> Array:
    return tensor(name, array.reshape(1) if array.size == 1 else array, dtypes, (1,))


def _exponents(scales: Array) -> Array:
    """A scale that is stored as a byte is a power of two."""
    return scales.view(_E8M0) if scales.dtype == np.uint8 else scales


def _fp4(octets: Array) -> Array:
    return unpack(octets, 4).view(DType.f4_e2m1.numpy)
