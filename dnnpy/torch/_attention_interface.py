"""`attn_implementation="dnnpy"` in transformers."""

import importlib.abc
import importlib.machinery
import math
import sys
from typing import Any

import torch

from ._attention import scaled_dot_product_attention

_NAME = "dnnpy"
_REGISTRY = "transformers.modeling_utils"


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """A mask, where transformers makes one, has the causality and the sliding window in it."""
    mask = None if attention_mask is None else attention_mask[..., : key.size(2)]
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    is_causal = bool(is_causal and mask is None and query.size(2) > 1)
    if position_bias is not None and mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, position_bias, -math.inf)
    elif position_bias is not None:
        mask = position_bias if mask is None else position_bias + mask
    result = scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal,
        scale=scaling, enable_gqa=True, softcap=softcap, sinks=s_aux,
    )  # fmt: skip
    return result.transpose(1, 2).contiguous(), None


def register() -> None:
    """Now if transformers' models are loaded, and else when they are: that takes seconds."""
    if _REGISTRY not in sys.modules:
        sys.meta_path.insert(0, _RegisterOnImport())
        return
    from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

    sys.modules[_REGISTRY].AttentionInterface.register(_NAME, attend)
    AttentionMaskInterface.register(_NAME, sdpa_mask)


class _RegisterOnImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = name == _REGISTRY and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        load = spec.loader.exec_module

        def load_and_register(module: Any) -> None:
            load(module)
            register()

        spec.loader.exec_module = load_and_register
        return spec
