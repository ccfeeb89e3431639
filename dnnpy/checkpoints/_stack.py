"""Layers that read the same input, joined into one."""

from collections.abc import Sequence
from typing import Any, TypeVar

import attrs
import numpy as np

from .. import InvalidArguments
from ._checks import Array
from ._float_weights import FloatWeights
from ._weights import QuantizedWeights

Weights = TypeVar("Weights", FloatWeights, QuantizedWeights)


def stack(layers: Sequence[Weights]) -> Weights:
    """One layer whose outputs are those of `layers` in turn, such as attention's q, k and v.

    They must be stored alike. If only some have a bias, the others get zeros.
    """
    if not isinstance(layers, Sequence) or not layers:
        raise InvalidArguments(f"layers={layers!r} must be a list of at least one layer")
    first = layers[0]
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
    if len(layers) == 1:
        return first
    fields = [f for f in ("values", "scales", "zero_points") if getattr(first, f, None) is not None]
    arrays: dict[str, Any] = {f: _joined([getattr(layer, f) for layer in layers]) for f in fields}
    if biases := [layer.bias for layer in layers if layer.bias is not None]:
        arrays["bias"] = _joined([_bias_or_zeros(layer, biases[0].dtype) for layer in layers])
    return attrs.evolve(first, **arrays)


def _storage(layer: FloatWeights | QuantizedWeights) -> dict[str, Any]:
    attr = layer.attr()
    return {
        "type": layer.desc.dtype,
        "the number of inputs": layer.desc.dims[1],
        "their scales' type or groups": attr.scales.get("weights"),
        "their zero points": attr.zero_points.get("weights"),
        "input_order": layer.input_order,
    }


def _bias_or_zeros(layer: FloatWeights | QuantizedWeights, dtype: Any) -> Array:
    return np.zeros(len(layer.values), dtype) if layer.bias is None else layer.bias


def _joined(arrays: list[Array]) -> Array:
    """Floats of several types are widened: numpy has no common type for bfloat16 and float16."""
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) > 1:
        arrays = [array.astype("f8" if np.dtype("f8") in dtypes else "f4") for array in arrays]
    return np.concatenate(arrays)
