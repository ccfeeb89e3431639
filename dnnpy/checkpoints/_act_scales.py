"""AWQ's scaled activations: `mlp.act.scales` divides the inputs of the layer after `mlp.act`."""

import re
from typing import Any

import attrs
import numpy as np

from .. import Unimplemented
from ._checks import FLOATS, Array, finite, tensor
from ._layer_weights import parameters_of
from ._tensor_file import TensorFile
from ._weights import QuantizedWeights, per_output

_ACTIVATION = re.compile("act|gelu|relu|silu")
_AFTER_ACTIVATION = re.compile(r"down|4h_to_h|^(c_proj|fc_out|fc2|w2|wo)$")


class ActScales:
    """Finds the modules that hold nothing but `scales`, and the layers that they feed."""

    def __init__(self, file: TensorFile) -> None:
        self._file = file
        self._modules: dict[str, list[str]] = {}
        self._has_down_layer: set[str] = set()
        for module, parts in file.parts.items():
            parent, _, child = module.rpartition(".")
            if parts == ["scales"]:
                self._modules.setdefault(parent, []).append(module)
            elif _AFTER_ACTIVATION.search(child):
                self._has_down_layer.add(parent)

    def fold(self, name: str, weights: QuantizedWeights) -> QuantizedWeights:
        parent, _, child = name.rpartition(".")
        is_known = parent in self._has_down_layer
        for module in self._modules.get(parent, ()):
            is_activation = _ACTIVATION.search(module.rpartition(".")[2])
            if is_activation and is_known and not _AFTER_ACTIVATION.search(child):
                continue
            source = f"{module}.scales"
            divisors = self._file.read(source)
            outputs, inputs = weights.shape
            if (divisors == 1).all() or (divisors.size != inputs and not is_known):
                continue
            if not is_activation or (outputs == inputs and not is_known):
                raise Unimplemented(
                    f"tensor {source!r} may scale this layer's inputs, but their names do not "
                    "tell. To apply it yourself, set fold_act_scales to False in "
                    "quantization_config"
                )
            weights = divide_inputs(weights, source, divisors)
        return weights


def divide_inputs(weights: QuantizedWeights, name: str, divisors: Array) -> QuantizedWeights:
    """The same codes. Where `divisors` vary within a group, every weight gets its own scale."""
    divisors = tensor(name, divisors.ravel(), FLOATS, weights.shape[1:]).astype(np.float32)
    with np.errstate(all="ignore"):
        finite(f"1 / {name}", 1 / divisors)
    if weights.input_order is not None:
        divisors = divisors[weights.input_order]
    group = np.arange(len(divisors)) // weights.group_size
    firsts = divisors[:: weights.group_size]
    weights, is_even = per_output(weights), np.array_equal(firsts[group], divisors)
    changes: dict[str, Any] = {} if is_even else {"group_size": 1}
    for field, array in parameters_of(weights).items():
        if not field.startswith("super_"):
            changes[field] = array = array if is_even else array.take(group, axis=1)
        if field in ("scales", "mins"):
            changes[field] = array.astype(np.float32) / (firsts if is_even else divisors)
    return attrs.evolve(weights, **changes)
