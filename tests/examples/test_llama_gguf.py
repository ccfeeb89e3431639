"""examples/llama.py on a tiny GGUF of mixed types, against transformers with gguf's own floats."""

import copy
import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from checkpoint_harness import random_gguf, save_gguf

gguf = pytest.importorskip("gguf")
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

llama = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples/llama.py")))

WIDTH, HEADS, KV_HEADS, VOCABULARY = 256, 4, 2, 320
TEXT = "It's 2024, isn't it?\n\n  The naïve cat sat on 12345 mats."
ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
METADATA = {
    "llama.embedding_length": WIDTH,
    "llama.feed_forward_length": WIDTH,
    "llama.block_count": 1,
    "llama.context_length": 128,
    "llama.attention.layer_norm_rms_epsilon": 1e-6,
    "llama.rope.freq_base": ROPE["rope_theta"],
    "llama.rope.dimension_count": WIDTH // HEADS,
}


def trained_tokenizer():
    """One that splits as SmolLM's does, and the metadata that llama.cpp's converter gives it."""
    pre = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre.Sequence([pre.Digits(True), pre.ByteLevel(False)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=["<end>"], initial_alphabet=pre.ByteLevel.alphabet()
    )
    tokenizer.train_from_iterator([TEXT, json.__doc__], trainer)
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    settings = {"model": "gpt2", "pre": "smollm", "merges": [*map(" ".join, merges)]}
    settings["tokens"] = [*map(tokenizer.id_to_token, range(VOCABULARY))]
    settings |= {"token_type": [3] + [1] * (VOCABULARY - 1), "eos_token_id": 0}
    return tokenizer, {f"tokenizer.ggml.{key}": value for key, value in settings.items()}


@pytest.fixture(scope="module")
def tiny():
    """Q4_K, with Q6_K where Q4_K_M has it."""
    rng = np.random.default_rng(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": VOCABULARY}
    sizes |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, rope_scaling=dict(ROPE), eos_token_id=0
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1), {}
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            stored = floats = rng.normal(1, 0.1, parameter.shape).astype("f4")
        else:
            is_wider = any(part in name for part in ("v_proj", "down_proj", "lm_head"))
            kind, size = ("Q6_K", 5e-5) if is_wider else ("Q4_K", 3e-4)
            stored, floats = random_gguf(rng, kind, parameter.shape, size)
        if "q_proj" in name or "k_proj" in name:
            floats = floats.reshape(-1, WIDTH // HEADS // 2, 2, WIDTH).swapaxes(1, 2)
        parameter.copy_(torch.tensor(floats.reshape(parameter.shape)))
        tensors[names.get_name(name, [".weight"])] = stored
    plain = ROPE["rope_theta"] ** -np.linspace(0, 1, WIDTH // HEADS // 2, endpoint=False)
    tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq.numpy()).astype("f4")
    tokenizer, metadata = trained_tokenizer()

    def save(folder, changes=(), extra=()):
        settings = {k: v for k, v in (METADATA | metadata | dict(changes)).items() if v is not None}
        path, heads = folder / "m.gguf", (HEADS, KV_HEADS)
        return save_gguf(path, tensors | dict(extra), heads=heads, metadata=settings)

    return SimpleNamespace(model=model, tokenizer=tokenizer, save=save)


@pytest.fixture
def command(engine, monkeypatch, capsys):
    monkeypatch.setattr("dnnpy.Engine", lambda: engine)

    def run(path, *options):
        monkeypatch.setattr(sys, "argv", ["llama.py", "--model", str(path), *options])
        try:
            llama.main()
        except SystemExit as stop:
            return f"failed: {stop.code}"
        return capsys.readouterr().out

    return run


def test_it_runs_by_its_path_alone(tiny, tmp_path, stream, command):
    path, prompt = tiny.save(tmp_path), tiny.tokenizer.encode(TEXT).ids
    ours = llama.Llama(stream, llama.open_checkpoint(path), "f16", len(prompt) + 3)
    ours.feed([prompt])
    exact = tiny.model(torch.tensor([prompt])).logits[0, -1].numpy()
    tolerance = exact.std() * {"f32": 1e-4, "f16": 2e-2}[ours.dtype]
    np.testing.assert_allclose(ours.logits.numpy()[0], exact, 0, tolerance)

    tokens = tiny.model.generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=False)
    text = tiny.tokenizer.decode(tokens[0].tolist()).rstrip("\N{REPLACEMENT CHARACTER}")
    assert command(path, "--prompt", TEXT, "--max-tokens", "3").startswith(text)


def test_its_layers_replace_those_of_a_torch_model(tiny, tmp_path):
    import dnnpy.torch

    model, tokens = copy.deepcopy(tiny.model), torch.tensor([[5, 60, 17]])
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.zero_()
    with pytest.raises(dnnpy.InvalidArguments, match="transformers_names"):
        dnnpy.torch.replace_linears(model, dnnpy.checkpoints.Checkpoint(tiny.save(tmp_path)))
    assert len(dnnpy.torch.replace_linears(model, llama.open_checkpoint(tmp_path / "m.gguf"))) == 8
    exact = tiny.model(tokens).logits
    torch.testing.assert_close(model(tokens).logits, exact, rtol=0, atol=1e-4 * exact.std())


def test_the_tokenizer_is_the_one_that_was_converted(tiny, tmp_path):
    text = f"{TEXT}<end> and more"
    assert llama.Texts(tiny.save(tmp_path), [text]).prompts == [tiny.tokenizer.encode(text).ids]


def test_a_sentencepiece_tokenizer_merges_by_score_and_falls_back_to_bytes(tmp_path):
    tokens = ["<unk>", "<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a"]
    settings = {"model": "llama", "tokens": tokens, "scores": [0.0] * 8 + [-2.0, -1.0, -3.0]}
    settings |= {"token_type": [2, 3, 6, 6] + [1] * 7, "bos_token_id": 1}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    texts = llama.Texts(save_gguf(tmp_path / "m.gguf", {}, metadata=metadata), ["abc abé"])
    expected = ["<s>", "▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>"]
    assert [tokens[index] for index in texts.prompts[0]] == expected
    assert texts.tokenizer.decode(texts.prompts[0]) == "abc abé"


@pytest.mark.parametrize(
    ("changes", "extra", "message"),
    [
        ({"llama.expert_count": 8}, {}, "llama.expert_count is 8"),
        ({"llama.rope.dimension_count": 32}, {}, "llama.rope.dimension_count is 32"),
        ({"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}, {}, "is 'yarn'"),
        ({"llama.block_count": None}, {}, "positive num_hidden_layers"),
        ({"tokenizer.ggml.pre": "falcon"}, {}, "tokenizer.ggml.pre is 'falcon'"),
        ({"tokenizer.ggml.merges": None}, {}, "it has no tokenizer.ggml.merges"),
        ({}, {"blk.0.attn_sinks.weight": np.ones(4, "f4")}, "a tensor blk.0.attn_sinks.weight"),
    ],
)
def test_a_file_that_it_cannot_run_is_refused(tiny, tmp_path, command, changes, extra, message):
    assert message in command(tiny.save(tmp_path, changes, extra))
