"""A GGUF file's metadata, as the config.json and the tokenizer that it was made from."""

from collections.abc import Mapping
from typing import Any

from dnnpy.checkpoints import Checkpoint

ROPE_DIVISORS = "rope_freqs.weight"
"""A number for each rotary frequency. It is how Llama 3's scaling is stored."""
SETTINGS = {
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "rope.freq_base": "rope_theta",
    "vocab_size": "vocab_size",
}
WHOLE_HEAD = ("attention.value_length", "rope.dimension_count")

CONTRACTIONS_AND_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
SIGNS_AND_SPACES = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
SPLITS = {
    "gpt-2": [GPT2_WORDS],
    "smollm": [r"\p{N}", GPT2_WORDS],
    "llama-bpe": [rf"{CONTRACTIONS_AND_WORDS}|\p{{N}}{{1,3}}|{SIGNS_AND_SPACES}"],
    "qwen2": [rf"{CONTRACTIONS_AND_WORDS}|\p{{N}}|{SIGNS_AND_SPACES}"],
}
"""By `tokenizer.ggml.pre`, the patterns that cut a text into words."""
UNKNOWN, CONTROL, USER_DEFINED = 2, 3, 4  # Among the values of tokenizer.ggml.token_type.
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def is_gguf(metadata: Mapping[str, Any]) -> bool:
    return "GGUF.version" in metadata


def section(metadata: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}


def gguf_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Raises ValueError for a setting that config.json would not carry."""
    architecture = checkpoint.config["general.architecture"]
    given = section(checkpoint.config, f"{architecture}.")
    config = {name: given.pop(key, None) for key, name in SETTINGS.items()}
    config |= {
        "model_type": architecture,
        "tie_word_embeddings": True,  # A stored head is used all the same.
        "attention_bias": "model.layers.0.self_attn.q_proj.bias" in checkpoint.names,
        "mlp_bias": "model.layers.0.mlp.up_proj.bias" in checkpoint.names,
    }
    scaling = given.pop("rope.scaling.type", "linear")
    if (factor := given.pop("rope.scaling.factor", None)) and scaling != "none":
        config["rope_scaling"] = {"rope_type": scaling, "factor": factor}
    if ROPE_DIVISORS in checkpoint.names:
        config["rope_divisors"] = checkpoint.tensor(ROPE_DIVISORS)
    width, heads = config["hidden_size"], config["num_attention_heads"]
    if isinstance(width, int) and isinstance(heads, int) and heads:  # Else read_config objects.
        for key, value in given.items():
            if value != ((config["head_dim"] or width // heads) if key in WHOLE_HEAD else 0):
                raise ValueError(f"unsupported model: {architecture}.{key} is {value!r}")
    return config


def gguf_end_tokens(metadata: Mapping[str, Any]) -> list[int]:
    keys = (f"tokenizer.ggml.{end}_token_id" for end in ("eos", "eot", "eom"))
    return [metadata[key] for key in keys if key in metadata]


def gguf_tokenizer(metadata: Mapping[str, Any]) -> Any:
    from tokenizers import AddedToken, processors

    given = section(metadata, "tokenizer.ggml.")
    builders = {"gpt2": byte_level_bpe, "llama": sentencepiece_bpe}
    if (kind := given.get("model")) not in builders:
        raise ValueError(f"tokenizer.ggml.model is {kind!r}, not in {tuple(builders)}")
    try:
        tokens = given["tokens"]
        tokenizer = builders[kind](given, {token: index for index, token in enumerate(tokens)})
        tokenizer.add_tokens(
            [
                AddedToken(token, special=role != USER_DEFINED, normalized=False)
                for token, role in zip(tokens, given["token_type"], strict=True)
                if role in (UNKNOWN, CONTROL, USER_DEFINED)
            ]
        )
        if given.get("add_bos_token", kind == "llama" or given.get("pre") == "llama-bpe"):
            first = [("first", given["bos_token_id"])]
            tokenizer.post_processor = processors.TemplateProcessing("first $A", None, first)
    except KeyError as error:
        raise ValueError(f"it has no tokenizer.ggml.{error.args[0]}") from None
    except Exception as error:  # tokenizers raises a bare Exception.
        raise ValueError(f"cannot read its tokenizer: {error}") from None
    return tokenizer


def byte_level_bpe(given: Mapping[str, Any], vocabulary: dict[str, int]) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models
    from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

    if (kind := given["pre"]) not in SPLITS:
        raise ValueError(f"tokenizer.ggml.pre is {kind!r}, not in {tuple(SPLITS)}")
    merges = [tuple(merge.split(" ")) for merge in given["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=kind == "llama-bpe"))
    splits = [Split(Regex(pattern), "isolated") for pattern in SPLITS[kind]]
    tokenizer.pre_tokenizer = Sequence(
        [*splits, ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece_bpe(given: Mapping[str, Any], vocabulary: dict[str, int]) -> Any:
    """Any two neighbours that make a token may merge, and the token of the best score is first."""
    from tokenizers import Tokenizer, decoders, models, normalizers

    scores = given["scores"]
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    prefix = [normalizers.Prepend(SPACE)] * given.get("add_space_prefix", True)
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", len(prefix))])
    return tokenizer
