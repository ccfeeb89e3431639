"""transformers' modules of experts: which ones Experts stands in for, and their checkpoints."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from transformers.activations import ACT2FN
from transformers.conversion_mapping import get_model_conversion_mapping

from .. import InvalidArguments, Unimplemented
from ..checkpoints import Checkpoint, stack
from ..post_ops import Glu
from ._experts import (
    STATE_NAMES,
    SWIGLU,
    Experts,
    mark_experts_transposed,
    refuse_act_order,
    stacked,
)

FUSED = ("gate_up_proj", "down_proj")
_LAYER_NAMES = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
_EXPERTS_LAYER = re.compile(rf"(.*?)\.(?:\d+\.\w+|{'|'.join(FUSED)})")


def find_experts(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {name: module for name, module in model.named_modules() if _glu_of(module)}


def _glu_of(module: Any) -> Glu | None:
    """None unless all that the module computes is known. Its flags are transformers' own."""
    is_plain = (
        type(module).__module__.startswith("transformers.models.")
        and "Qwen3OmniMoeThinker" not in type(module).__name__  # Its model reads its parameters.
        and getattr(module, "has_gate", False)
        and not getattr(module, "has_post_expert_norm", False)
        and module.state_dict().keys() == set(STATE_NAMES if module.has_bias else FUSED)
    )
    gate = module._apply_gate.__qualname__ if is_plain else None
    if gate == "GptOssExperts._apply_gate":
        return Glu("swish", module.alpha, limit=module.limit, shift=1)
    is_silu = type(getattr(module, "act_fn", None)) in (torch.nn.SiLU, type(ACT2FN["silu"]))
    return SWIGLU if gate == "_default_apply_gate" and is_silu and module.is_concatenated else None


def experts_stand_in(module: Any, parts: Mapping[str, Any], **options: Any) -> Experts:
    """`parts` are named as the module's parameters."""
    arguments = (parts.get(name + suffix) for suffix in ("", "_bias") for name in FUSED)
    options |= {"glu": _glu_of(module), "interleaved": not module.is_concatenated}
    experts = Experts(*arguments, **options)
    experts.train(module.training)
    if module.is_transposed:
        mark_experts_transposed(experts)
    return experts


def layer_names(model: Any) -> tuple[str, ...]:
    """What this architecture's checkpoints call an expert's gate, up and down."""
    patterns = (p for each in get_model_conversion_mapping(model) for p in each.source_patterns)
    return _LAYER_NAMES[any("experts.*.w1." in pattern for pattern in patterns)]


def holder_of(layer: str) -> str | None:
    """The module of experts that a checkpoint's layer would belong to."""
    match = _EXPERTS_LAYER.fullmatch(layer)
    return match[1] if match else None


def refuse_unread_codes(checkpoint: Checkpoint) -> None:
    """transformers would take them for weights, and drop their scales."""
    for name in checkpoint.names:
        stem = re.sub(r"_(scale|scale_inv|packed)$", "", name)
        if stem == name or stem.removesuffix(".weight") in checkpoint.layers:
            continue
        is_stored = stem in checkpoint.names
        if checkpoint.tensor(stem).itemsize == 1 if is_stored else stem.endswith(FUSED):
            raise Unimplemented(
                f"{stem}: it is stored quantized, with {name}, but not as a layer that "
                "dnnpy.checkpoints reads: load it without DnnpyConfig"
            )


def placeholder(module: Any, name: str) -> torch.nn.Module:
    """With the one parameter `name`, which may have dots, and is as large as `module`'s weights."""
    first, _, rest = name.partition(".")
    holder = torch.nn.Module()
    own = (
        placeholder(module, rest) if rest else torch.nn.Parameter(module.down_proj.repeat(1, 3, 1))
    )
    setattr(holder, first, own)
    return holder


def read_experts(module: Any, checkpoint: Checkpoint, source: str, device: Any) -> dict[str, Any]:
    """The `parts` that the checkpoint has for `module`, under the name `source`."""
    if f"{source}.{FUSED[0]}" in checkpoint.expert_layers:
        if module.is_concatenated:
            raise Unimplemented("its experts are stored as gpt-oss's, but the model is another")
        lists = [checkpoint.experts(f"{source}.{name}") for name in FUSED]
    else:
        stored = {name for name in checkpoint.layers if name.startswith(f"{source}.")}
        kinds = _LAYER_NAMES[any(name.endswith(".w1") for name in stored)]
        names = [[f"{source}.{i}.{kind}" for kind in kinds] for i in range(len(module.down_proj))]
        if odd := sorted(stored ^ {name for three in names for name in three}):
            raise InvalidArguments(
                f"{checkpoint} must have the three layers of {len(names)} experts, all quantized, "
                f"but {'also has' if odd[0] in stored else 'lacks'} {odd[0]}"
            )
        lists, interleave = [[], []], not module.is_concatenated
        for gate, up, down in (map(checkpoint.layer, three) for three in names):
            refuse_act_order([gate, up])
            lists[0].append(stack([gate, up], interleave=interleave))
            lists[1].append(down)
    parts: dict[str, Any] = {}
    for name, layers in zip(FUSED, lists, strict=True):
        shape = [len(layers), *layers[0].shape[:: -1 if module.is_transposed else 1]]
        require_shape(module, name, shape)
        parts[name], parts[f"{name}_bias"] = stacked(name, layers, device=device)
        if module.has_bias and any(layer.bias is None for layer in layers):
            raise InvalidArguments(f"{checkpoint} lacks a bias of {name}")
    return parts


def require_shape(module: Any, name: str, stored: Any) -> None:
    if list(stored) != (needed := list(module.get_parameter(name).shape)):
        raise InvalidArguments(f"{name} is {needed}, but the checkpoint has {list(stored)}")
