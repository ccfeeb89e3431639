"""AWQ's scaled activations: `mlp.act.scales` divides the inputs of the layer after `mlp.act`."""

import re

import attrs
import numpy as np

from .. import Unimplemented
from ._checks import FLOATS, Array, finite, tensor
from ._tensor_file import TensorFile
from ._weights import QuantizedWeights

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
    scales = weights.scales.astype(np.float32)
    if np.array_equal(firsts[group], divisors):
        return attrs.evolve(weights, scales=scales / firsts)
    scales = scales.take(group, axis=1)
    scales /= divisors
    zeros = None if weights.zero_points is None else weights.zero_points.take(group, axis=1)
    return attrs.evolve(weights, scales=scales, zero_points=zeros, group_size=1)
