"""Layers that read the same input, joined into one."""

from collections.abc import Sequence
from typing import Any, TypeVar

import attrs
import numpy as np

from .. import InvalidArguments
from ._checks import Array
from ._float_weights import FloatWeights
from ._layer_weights import parameters_of
from ._weights import QuantizedWeights, per_output

Weights = TypeVar("Weights", FloatWeights, QuantizedWeights)


def stack(layers: Sequence[Weights], *, interleave: bool = False) -> Weights:
    """One layer whose outputs are those of `layers` in turn, such as attention's q, k and v.

    They must be stored alike. If only some have a bias, the others get zeros. With `interleave`,
    layers of one size take turns output by output, as `post_ops.Glu` wants gate and up.
    """
    if not isinstance(layers, Sequence) or not layers:
        raise InvalidArguments(f"layers={layers!r} must be a list of at least one layer")
    first: Weights = layers[0]
    for index, layer in enumerate(layers):
        if not isinstance(layer, FloatWeights | QuantizedWeights):
            raise InvalidArguments(
                f"layers[{index}] must be FloatWeights or QuantizedWeights, not {type(layer)}"
            )
        for (what, ours), theirs in zip(
            _storage(first).items(), _storage(layer).values(), strict=True
        ):
            if not np.array_equal(ours, theirs):
                raise InvalidArguments(
                    f"{first} and {layer} differ in {what}, so cannot be stacked"
                )
        if interleave and layer.shape != first.shape:
            raise InvalidArguments(f"{first} and {layer} differ in size, so cannot be interleaved")
    if len(layers) == 1:
        return first
    rows = getattr(first, "group_rows", 1)
    if rows > 1 and (interleave or any(len(layer.values) % rows for layer in layers[:-1])):
        unblocked: list[Any] = [per_output(x) for x in layers if isinstance(x, QuantizedWeights)]
        layers, first = unblocked, unblocked[0]
    fields = ("values", *parameters_of(first))
    parts = {field: [getattr(layer, field) for layer in layers] for field in fields}
    if biases := [layer.bias for layer in layers if layer.bias is not None]:
        parts["bias"] = [_bias_or_zeros(layer, biases[0].dtype) for layer in layers]
    arrays: dict[str, Any] = {field: _joined(each, interleave) for field, each in parts.items()}
    return attrs.evolve(first, **arrays)


def _storage(layer: FloatWeights | QuantizedWeights) -> dict[str, Any]:
    attr = layer.attr()
    return {
        "type": layer.desc.dtype,
        "the number of inputs": layer.desc.dims[1],
        "their scales' type or groups": attr.scales.get("weights"),
        "their zero points": attr.zero_points.get("weights"),
        "their super-scales": attr.super_scales.get("weights"),
        "their mins": [attr.mins.get("weights"), attr.super_mins.get("weights")],
        "codebook": attr.codebooks.get("weights"),
        "accumulation": attr.accumulation,
        "input_order": layer.input_order,
    }


def _bias_or_zeros(layer: FloatWeights | QuantizedWeights, dtype: Any) -> Array:
    return np.zeros(len(layer.values), dtype) if layer.bias is None else layer.bias


def _joined(arrays: list[Array], interleave: bool) -> Array:
    """Floats of several types are widened: numpy has no common type for bfloat16 and float16."""
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) > 1:
        arrays = [array.astype("f8" if np.dtype("f8") in dtypes else "f4") for array in arrays]
    if interleave:
        return np.stack(arrays, axis=1).reshape(-1, *arrays[0].shape[1:])
    return np.concatenate(arrays)
