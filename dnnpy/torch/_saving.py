"""A transformers model's tensors and quantization_config, in a standard format."""

import collections
import re
from collections.abc import Iterator
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from .. import Unimplemented
from ._experts import STATE_NAMES, Experts, layers_of
from ._formats import compressed_tensors, gptq_tensors, whole_groups
from ._linear import Linear
from ._packed_layer import has_input_order, is_transposed, set_saves_weight, weights_of
from ._replace import find_layers, naming
from ._replace_experts import find_experts, layer_names
from ._weights import SCALES, VALUES, ZERO_POINTS, Weights

_Scheme = tuple[int, int, bool]
"""The bits, the group size (-1 for one group), and whether it is symmetric."""


def standard_form(model: Any) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """compressed-tensors, unless it cannot say it: it knows neither Conv1D nor act-order."""
    layers = {name: m for name, m in model.named_modules() if isinstance(m, Linear)}
    try:
        set_saves_weight(model, False)
        state = model.state_dict()
    finally:
        set_saves_weight(model, True)
    is_act_order = any(map(has_input_order, layers.values()))
    is_gptq = is_act_order or any(map(is_transposed, layers.values()))
    schemes: dict[_Scheme, list[str]] = collections.defaultdict(list)
    for name, weights in _take_layers(model, state):
        with naming(name, ". To save its floats, pass state_dict() to torch.save"):
            if SCALES not in weights.types:
                raise Unimplemented("its weights are not quantized")
            weights = weights if is_gptq else whole_groups(weights)
            tensors = (gptq_tensors if is_gptq else compressed_tensors)(weights)
        state |= {f"{name}.{part}": t.cpu().contiguous() for part, t in tensors.items()}
        size = -1 if weights.tensors[SCALES].shape[1] == 1 else weights.group_size
        schemes[weights.types[VALUES].bits, size, ZERO_POINTS not in weights.types].append(name)
    # The commonest scheme is the default, and the others list their layers.
    ranked = sorted(schemes, key=lambda scheme: -len(schemes[scheme]))
    named = {scheme: _with_stored_names(model, schemes[scheme]) for scheme in ranked[1:]}
    if is_gptq:
        has_head = isinstance(model.get_output_embeddings(), Linear)
        config = _gptq_config(ranked[0], named, list(find_layers(model)))
        return state, config | {"desc_act": is_act_order, "lm_head": has_head}
    # compressed-tensors' target "Linear" takes in subclasses too.
    subclasses = (n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear))
    ignore = [name for name in subclasses if name not in layers]
    # Other readers hold routers and experts as Linear layers.
    for name, module in model.named_modules():
        if any(isinstance(child, Experts) for child in module.children()):
            ignore += [
                f"{name}.{n}" for n, m in module.named_children() if "Router" in type(m).__name__
            ]
    ignore = _with_stored_names(model, ignore)
    ignore += [
        f"re:{re.escape(name)}\\." for name in _with_stored_names(model, list(find_experts(model)))
    ]
    return state, _compressed_config(named | {s: ["Linear"] for s in ranked[:1]}, ignore)


def _take_layers(model: Any, state: dict[str, torch.Tensor]) -> Iterator[tuple[str, Weights]]:
    """Takes the weights out of `state`. Each expert is three layers, with biases of their own."""
    kinds = layer_names(model)
    for name, module in model.named_modules():
        if isinstance(module, Linear):
            del state[f"{name}.weight"]
            yield name, weights_of(module)
        elif isinstance(module, Experts):
            for part in STATE_NAMES:
                state.pop(f"{name}.{part}", None)
            for expert, kind, weights, bias in layers_of(module):
                layer = f"{name}.{expert}.{kinds[kind]}"
                if bias is not None:
                    state[f"{layer}.bias"] = bias
                yield layer, weights


def _with_stored_names(model: Any, names: list[str]) -> list[str]:
    """Some readers match the modules' names, and some those in the file, which may be older."""
    stored = revert_weight_conversion(model, {f"{name}.scales": torch.empty(0) for name in names})
    return sorted({*names, *(key.removesuffix(".scales") for key in stored)})


def _compressed_config(targets: dict[_Scheme, list[str]], ignore: list[str]) -> dict[str, Any]:
    groups = {}
    for index, ((bits, size, is_symmetric), names) in enumerate(targets.items()):
        weights = {"type": "int", "num_bits": bits, "symmetric": is_symmetric}
        weights |= (
            {"strategy": "channel"} if size < 0 else {"strategy": "group", "group_size": size}
        )
        groups[f"group_{index}"] = {
            "targets": names,
            "weights": weights,
            "format": "pack-quantized",
        }
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignore,
    }


def _gptq_config(
    usual: _Scheme, others: dict[_Scheme, list[str]], floats: list[str]
) -> dict[str, Any]:
    def settings(scheme: _Scheme) -> dict[str, Any]:
        return dict(zip(("bits", "group_size", "sym"), scheme, strict=True))

    dynamic = {f"+:{re.escape(n)}$": settings(s) for s, names in others.items() for n in names}
    dynamic |= {f"-:{re.escape(name)}$": {} for name in floats}
    config = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "dynamic": dynamic}
    return config | settings(usual)
