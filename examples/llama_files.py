"""Reads a Llama-family model's files as transformers does, and refuses what llama.py cannot run."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from llama_gguf import ROPE_DIVISORS, gguf_config, gguf_end_tokens, gguf_tokenizer, is_gguf
from model_download import DownloadError, download

import dnnpy as dnn
from dnnpy.checkpoints import Checkpoint, FloatWeights, QuantizedWeights, quantize, stack

Weights = FloatWeights | QuantizedWeights

NEEDED_FILES = ("config.json", "tokenizer.json")
OPTIONAL_FILES = (
    "generation_config.json",
    "quantization_config.json",
    "quantize_config.json",
    "quant_config.json",
)
SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads".split()
MODEL_DEFAULTS = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"num_key_value_heads": 32, "sliding_window": 4096},
}
FIXED_SETTINGS = {
    "hidden_act": "silu",
    "is_causal": True,
    "partial_rotary_factor": 1,
    "per_layer_config": {},
    "rope_interleaved": False,
}
"""These change the result, and llama.py has one value for each."""
ROPE_SETTINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
ROPE_KEYS = ("type", "rope_type", "rope_theta", "partial_rotary_factor", *ROPE_SETTINGS["llama3"])

EMBEDDINGS, HEAD = "model.embed_tokens", "lm_head"
BLOCK = r"model\.layers\.\d+\."
LINEAR = re.compile(rf"{BLOCK}(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj|{HEAD}|{EMBEDDINGS}")
NORM = re.compile(rf"({BLOCK}(input|post_attention)_layernorm|model\.norm)\.weight")
HARMLESS_TENSOR = re.compile(r".*\.(rotary_emb\.\w+|self_attn\.[qkv]_(scale|zero_point))")
"""Tables that follow from the config, and the scales of a quantized cache."""


def model_folder(name: str) -> Path:
    """Or the GGUF file that stands for one."""
    if (folder := Path(name).expanduser()).is_dir() or folder.suffix.lower() == ".gguf":
        return folder
    if folder.exists():
        raise ValueError("--model takes a .gguf, or else the folder of config.json and not a file")
    try:
        return download(name, NEEDED_FILES, OPTIONAL_FILES)
    except DownloadError as error:
        raise ValueError(
            f"there is no such folder, and {error}\n--model also takes a folder with "
            f"{', '.join(NEEDED_FILES)} and the safetensors."
        ) from None


def read_tokenizer(path: Path) -> Any:
    from tokenizers import Tokenizer

    if path.is_dir():
        return read_file(path / "tokenizer.json", Tokenizer.from_str)
    return gguf_tokenizer(Checkpoint(path).config)


def read_file(path: Path, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(path.read_text("utf-8-sig"))
    except Exception as error:  # tokenizers raises a bare Exception.
        raise ValueError(f"cannot read {path.name}: {error}") from None


def end_tokens(folder: Path, config: Mapping[str, Any]) -> list[int]:
    if is_gguf(config):
        return gguf_end_tokens(config)
    path = folder / "generation_config.json"
    settings = read_file(path, lambda text: dict(json.loads(text))) if path.exists() else config
    return np.ravel(settings.get("eos_token_id")).tolist()


def stored_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    return gguf_config(checkpoint) if is_gguf(checkpoint.config) else checkpoint.config


def read_config(given: Mapping[str, Any], context: int) -> SimpleNamespace:
    """config.json with its defaults filled in. Raises ValueError for what llama.py cannot run."""
    if not given:
        raise ValueError("config.json is missing or empty")
    require_one_of("model_type", given.get("model_type"), tuple(MODEL_DEFAULTS))
    c = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": False, **FIXED_SETTINGS}
    c |= without_nulls({**MODEL_DEFAULTS[given["model_type"]], **given})
    c |= rope_settings(c)
    for name, value in FIXED_SETTINGS.items():
        require_one_of(name, c[name], (value,))
    for name in ("tie_word_embeddings", "use_sliding_window", "attention_bias", "mlp_bias"):
        require_one_of(name, c.setdefault(name, False), (False, True))
    require_positive(c, SIZES, int)
    c.setdefault("num_key_value_heads", c["num_attention_heads"])
    c.setdefault("head_dim", c["hidden_size"] // c["num_attention_heads"])
    limits = ["max_position_embeddings"]
    if c["model_type"] == "mistral" or c["use_sliding_window"]:
        limits.append("sliding_window")
    limits = [name for name in limits if name in c]
    require_positive(c, ("num_key_value_heads", "head_dim", *limits), int)
    require_positive(c, ("rope_theta", *ROPE_SETTINGS[c["rope_type"]]), int | float)
    if c["num_attention_heads"] % c["num_key_value_heads"]:
        raise ValueError("config.json: num_key_value_heads must divide num_attention_heads")
    if context > (limit := min((c[name] for name in limits), default=math.inf)):
        raise ValueError(f"the prompt and --max-tokens make {context} tokens; the limit is {limit}")
    return SimpleNamespace(**c)


def rope_settings(c: Mapping[str, Any]) -> dict[str, Any]:
    name = "rope_scaling" if c.get("rope_scaling") else "rope_parameters"
    if not isinstance(rope := c.get(name, {}), dict):
        raise ValueError(f"config.json: {name} is {rope!r}, but must map names to values")
    rope = without_nulls(rope)
    kind = rope.get("rope_type", rope.get("type", "default"))
    require_one_of("rope_type", kind, tuple(ROPE_SETTINGS))
    for key in rope:
        require_one_of(f"a key of {name}", key, ROPE_KEYS)
    length = "original_max_position_embeddings"  # The one setting whose outer copy wins.
    rope[length] = c.get(length, rope.get(length, c.get("max_position_embeddings")))
    return dict.fromkeys(ROPE_SETTINGS[kind]) | rope | {"rope_type": kind}


def without_nulls(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def require_one_of(name: str, value: Any, supported: tuple[Any, ...]) -> None:
    if value not in supported:
        raise ValueError(f"unsupported model: {name} is {value!r}, not in {supported}")


def require_positive(c: Mapping[str, Any], names: Sequence[str], kind: Any) -> None:
    for name in names:
        if not isinstance(c.get(name), kind) or c[name] <= 0:
            raise ValueError(f"config.json needs a positive {name}, not {c.get(name)!r}")


def rope_tables(c: SimpleNamespace, positions: int) -> tuple[np.ndarray, np.ndarray]:
    frequencies = c.rope_theta ** -(np.arange(0, c.head_dim, 2) / c.head_dim)
    if c.rope_type == "linear":
        frequencies /= c.factor
    elif c.rope_type == "llama3":  # Slow waves are stretched, fast ones kept, the rest blended.
        turns = c.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = np.interp(turns, (c.low_freq_factor, c.high_freq_factor), (0, 1))
        frequencies *= kept + (1 - kept) / c.factor
    if (divisors := getattr(c, "rope_divisors", None)) is not None:
        require_shape(ROPE_DIVISORS, np.shape(divisors), frequencies.shape)
        frequencies /= divisors
    angles = np.outer(np.arange(positions), frequencies)
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


def check_tensors(checkpoint: Checkpoint, c: SimpleNamespace) -> None:
    """Refuses a tensor of the model that llama.py would leave out, or that the config denies."""
    is_all_model = is_gguf(checkpoint.config)
    for name in checkpoint.names:
        module, _, part = name.rpartition(".")
        if LINEAR.fullmatch(module) and part == "bias":
            # GPTQ stores zeros for a layer that has no bias.
            if not has_bias(module, c) and checkpoint.tensor(name).any():
                raise ValueError(f"{name} is not zero, but config.json calls for no such bias")
        elif LINEAR.fullmatch(module) and (part == "weight" or module in checkpoint.layers):
            continue  # Checkpoint.layer accounts for the tensors of a quantized layer.
        elif NORM.fullmatch(name) or HARMLESS_TENSOR.fullmatch(name) or name == ROPE_DIVISORS:
            continue
        elif is_all_model or name.startswith(("model.", HEAD, "base_model.")):  # Or a LoRA's.
            raise ValueError(f"unsupported model: it has a tensor {name}")


def has_bias(module: str, c: SimpleNamespace) -> bool:
    if c.model_type == "qwen2":
        return module.endswith(("q_proj", "k_proj", "v_proj"))
    is_wanted = c.attention_bias if "self_attn" in module else c.mlp_bias and "mlp" in module
    return c.model_type == "llama" and is_wanted


def is_stored(checkpoint: Checkpoint, name: str) -> bool:
    return name in checkpoint.layers or f"{name}.weight" in checkpoint.names


def head_name(checkpoint: Checkpoint, c: SimpleNamespace) -> str:
    """Tying only stands in for a tensor that is not stored."""
    return EMBEDDINGS if c.tie_word_embeddings and not is_stored(checkpoint, HEAD) else HEAD


def read_embeddings(checkpoint: Checkpoint, c: SimpleNamespace) -> np.ndarray:
    is_shared = c.tie_word_embeddings and not is_stored(checkpoint, EMBEDDINGS)
    name = HEAD if is_shared and is_stored(checkpoint, HEAD) else EMBEDDINGS
    if name in checkpoint.layers:
        table = checkpoint.layer(name).dequantize()
    else:
        table = checkpoint.tensor(f"{name}.weight")
    require_shape("an embedding", table.shape[1:], (c.hidden_size,))
    return table


def require_shape(name: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if shape != wanted:
        raise ValueError(f"{name} has shape {shape}, but config.json calls for {wanted}")


def read_layer(checkpoint: Checkpoint, name: str, dtype: str) -> Weights:
    """A layer that is stored quantized is kept so. A float one is rounded to `dtype`."""
    if name in checkpoint.layers:
        return checkpoint.layer(name)
    weights = checkpoint.tensor(name + ".weight")
    bias = checkpoint.tensor(name + ".bias") if name + ".bias" in checkpoint.names else None
    if dtype in ("f32", "f16"):
        return FloatWeights(weights, dtype, bias=bias)
    if dtype == "s8" or name in (HEAD, EMBEDDINGS):  # At 4 bits, the head would lose the most.
        return quantize(weights, "s8", None, bias=bias)
    return quantize(weights, dtype, 32, bias=bias)


def join(layers: Sequence[Weights], dtype: dnn.DType, interleave: bool) -> list[Weights]:
    """Stacks the first layers that are stored alike. To interleave unlike ones, it takes floats."""
    try:
        return [stack(layers, interleave=interleave)]
    except dnn.InvalidArguments:
        if not interleave:
            return [*join(layers[:-1], dtype, False), layers[-1]]
        floats = [FloatWeights(x.dequantize(), dtype, bias=x.bias) for x in layers]
        return [stack(floats, interleave=True)]
