"""GPTQ, AWQ and compressed-tensors, which each pack their fields into int32 words another way."""

import warnings

import numpy as np

from .. import InvalidArguments
from ._checks import FLOATS, Array, ceil_div, count, group_length, supported, tensor
from ._codes import field_width, from_codes, unpack
from ._weights import QuantizedWeights

_WORDS = (np.int32, np.uint32)
_INDICES = (np.int32, np.int64)
_AWQ_FIELD_OF_COLUMN = (0, 4, 1, 5, 2, 6, 3, 7)


def from_gptq(
    qweight: Array,
    qzeros: Array,
    scales: Array,
    g_idx: Array | None = None,
    *,
    checkpoint_format: str,
    group_size: int | None,
    bits: int = 4,
    sym: bool = False,
    bias: Array | None = None,
) -> QuantizedWeights:
    """A GPTQ layer, or a shard of one. `checkpoint_format` is "gptq" (version 1) or "gptq_v2".

    With `sym`, zero points that belong to the other version are an error.
    """
    version = supported("checkpoint_format", checkpoint_format, ("gptq", "gptq_v2"))
    bits = field_width(bits)
    per_word = 32 // bits
    rows, outputs = tensor("qweight", qweight, _WORDS, (f"IC/{per_word}", "OC")).shape
    features = rows * per_word
    if g_idx is not None:
        features = len(tensor("g_idx", g_idx, _INDICES, ("IC",)))
        if ceil_div(features, per_word) != rows:
            raise InvalidArguments(
                f"g_idx has {features} entries, but qweight has {rows} rows of {per_word} inputs"
            )
    length = group_length(group_size, features)
    groups = ceil_div(features, length) if g_idx is None else "groups"
    scales = tensor("scales", scales, FLOATS, (groups, outputs))
    qzeros = tensor("qzeros", qzeros, _WORDS, (len(scales), ceil_div(outputs, per_word)))
    zeros = unpack(qzeros, bits)[:, :outputs]
    if version == "gptq":
        zeros = _plus_one(zeros, bits)
    middle = 1 << bits - 1
    mixed_up, other = (middle + 1, "gptq_v2") if version == "gptq" else (middle - 1, "gptq")
    if sym and (zeros == mixed_up).all():
        raise InvalidArguments(
            f"qzeros hold {mixed_up} when read as checkpoint_format={version!r}, but symmetric "
            f"weights have {middle}: the checkpoint is mislabelled, and its format is {other!r}"
        )
    return from_codes(
        lambda rows: unpack(qweight.T[rows], bits),
        features,
        scales.T,
        zeros.T,
        bits=bits,
        group_size=length,
        g_idx=g_idx,
        bias=bias,
    )


def _plus_one(stored: Array, bits: int) -> Array:
    """Version 1 stores each zero point less one, so 0 wraps round."""
    zeros: Array = stored + np.uint8(1) & (1 << bits) - 1
    if not zeros.all():
        warnings.warn(
            "qzeros hold zero points of 0, which checkpoint_format='gptq' stores ambiguously: "
            "some writers alter the next output channels' too. Each field is read on its own; "
            "a 'gptq_v2' export has no such doubt",
            stacklevel=3,
        )
    return zeros


def from_awq(
    qweight: Array,
    qzeros: Array,
    scales: Array,
    *,
    group_size: int | None,
    bias: Array | None = None,
) -> QuantizedWeights:
    """An AWQ layer in the GEMM variant, which is always 4-bit."""
    features, words = tensor("qweight", qweight, _WORDS, ("IC", "OC/8")).shape
    length = group_length(group_size, features)
    groups = ceil_div(features, length)
    scales = tensor("scales", scales, FLOATS, (groups, words * 8))
    zeros = _awq_columns(tensor("qzeros", qzeros, _WORDS, (groups, words)))
    return from_codes(
        lambda rows: _awq_columns(qweight[:, rows.start // 8 : rows.stop // 8]).T,
        features,
        scales.T,
        zeros.T,
        bits=4,
        group_size=length,
        g_idx=None,
        bias=bias,
    )


def _awq_columns(words: Array) -> Array:
    fields = unpack(words, 4).reshape(-1, 8)
    return fields.take(_AWQ_FIELD_OF_COLUMN, axis=1).reshape(len(words), -1)


def from_compressed_tensors(
    weight_packed: Array,
    weight_scale: Array,
    weight_shape: Array,
    weight_zero_point: Array | None = None,
    weight_g_idx: Array | None = None,
    *,
    group_size: int | None,
    bits: int = 4,
    bias: Array | None = None,
) -> QuantizedWeights:
    """A layer in compressed-tensors' "pack-quantized" format: per group, channel or tensor."""
    bits = field_width(bits)
    per_word = 32 // bits
    extents = tensor("weight_shape", weight_shape, _INDICES, (2,)).tolist()
    outputs, features = (count("an extent of weight_shape", extent) for extent in extents)
    packed = tensor("weight_packed", weight_packed, _WORDS, (outputs, ceil_div(features, per_word)))
    length = group_length(group_size, features)
    groups = ceil_div(features, length) if weight_g_idx is None else "groups"
    scales = tensor("weight_scale", _per_channel(weight_scale, outputs), FLOATS, (outputs, groups))
    zeros = weight_zero_point
    if isinstance(zeros, np.ndarray) and zeros.dtype == np.int8:  # Per tensor, it is not packed.
        signed = tensor("weight_zero_point", _per_channel(zeros, outputs), (np.int8,), scales.shape)
        zeros = signed.view(np.uint8) + np.uint8(1 << bits - 1)
        if int(zeros.max()) >> bits:
            raise InvalidArguments(
                f"weight_zero_point holds {signed.flat[zeros.argmax()]}, beyond {bits} signed bits"
            )
    elif zeros is not None:
        shape = (ceil_div(outputs, per_word), scales.shape[1])
        zeros = unpack(tensor("weight_zero_point", zeros, _WORDS, shape).T, bits).T[:outputs]
    return from_codes(
        lambda rows: unpack(packed[rows], bits),
        features,
        scales,
        zeros,
        bits=bits,
        group_size=length,
        g_idx=weight_g_idx,
        bias=bias,
    )


def _per_channel(parameter: Array, outputs: int) -> Array:
    is_per_tensor = isinstance(parameter, np.ndarray) and parameter.shape in ((), (1,))
    return np.tile(parameter, (outputs, 1)) if is_per_tensor else parameter
