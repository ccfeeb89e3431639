"""What transformers calls the tensors of a GGUF file."""

import re

ARCHITECTURES = ("llama", "qwen2", "qwen3")
"""Their tensors hold the same values in both, once q and k are back in order."""

_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_BLOCK_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_IN_BLOCK = re.compile(r"blk\.(\d+)\.(\w+)")


def transformers_name(name: str) -> str:
    """A tensor that transformers does not have keeps its name."""
    module, dot, part = name.rpartition(".")
    if (match := _IN_BLOCK.fullmatch(module)) and match[2] in _BLOCK_MODULES:
        return f"model.layers.{match[1]}.{_BLOCK_MODULES[match[2]]}.{part}"
    return _MODULES.get(module, module) + dot + part
