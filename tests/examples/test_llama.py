"""examples/llama.py on tiny random models, against transformers."""

import copy
import itertools
import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from checkpoint_harness import random_gptq
from safetensors.numpy import load_file, save_file

from dnnpy import Stream
from dnnpy.checkpoints import Checkpoint

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "examples/llama.py"
llama = SimpleNamespace(**runpy.run_path(str(SCRIPT)))

SIZES = {
    "vocab_size": 200,
    "hidden_size": 192,
    "intermediate_size": 320,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
TOKENS = np.random.default_rng(0).integers(0, 200, 270).tolist()


def saved_model(folder, model_type="llama", **settings):
    """Its weights are large enough for attention to be sharp, and no norm or bias is neutral."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    config.bos_token_id = config.eos_token_id = None
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_(mean="norm" in name, std=0.1)
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = tmp_path_factory.mktemp("tiny")
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(201)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(2)  # Some files carry such a setting, which transformers ignores.
    tokenizer.save(str(folder / "tokenizer.json"))
    return SimpleNamespace(model=saved_model(folder), folder=folder, files=Checkpoint(folder))


def linear_layers(model):
    return [item for item in model.named_modules() if isinstance(item[1], torch.nn.Linear)]


def assert_same_logits(ours, theirs, ends):
    """Feeds TOKENS in pieces that stop at `ends`."""
    exact = theirs(torch.tensor([TOKENS[: ends[-1]]])).logits[0].numpy()
    tolerance = exact.std() * {"f32": 1e-4, "f16": 2e-2}[ours.dtype]
    for start, end in itertools.pairwise([0, *ends]):
        ours.feed([TOKENS[start:end]])
        np.testing.assert_allclose(ours.logits.numpy()[0], exact[end - 1], 0, tolerance)


@pytest.mark.parametrize("weights", ["f32", "f16", "s8", "u4"])
@pytest.mark.sampled(4)
def test_logits_equal_those_of_the_same_rounded_weights(stream, tiny, weights):
    theirs = copy.deepcopy(tiny.model)
    for name, layer in linear_layers(theirs):
        rounded = llama.read_layer(tiny.files, name, weights).dequantize()
        layer.weight.copy_(torch.from_numpy(rounded))
    ours = llama.Llama(stream, tiny.files, weights, len(TOKENS))
    assert_same_logits(ours, theirs, [5, 6, 63, 64, 65, 66, 268, 269, 270])


@pytest.mark.parametrize("weights", ["f32", "u4"])
def test_nothing_is_built_or_allocated_after_the_first_token(engine, tiny, weights):
    tokens = llama.Llama(Stream(engine), tiny.files, weights, 512).generate([[7]], 512)
    next(tokens)
    before = engine.programs_built, engine.buffers_allocated
    assert len(list(tokens)) == 511
    assert (engine.programs_built, engine.buffers_allocated) == before


def test_prompts_of_different_lengths_continue_as_each_does_alone(stream, tiny, monkeypatch):
    """The pieces cut through the prompts, and the texts grow across the ends of their pages."""
    monkeypatch.setitem(llama.Llama.feed.__globals__, "MOST_ROWS", 100)
    prompts = [TOKENS[:60], TOKENS[60:61], TOKENS[61:250], TOKENS[250:]]
    ours = llama.Llama(stream, tiny.files, "f32", 200, len(prompts))
    for layer in ours.layers:
        for cache in (layer.keys, layer.values):
            cache.write(stream, np.full(cache.desc.dims, np.nan))
    added = np.transpose(list(ours.generate(prompts, 10)))
    for prompt, tokens, logits in zip(prompts, added, ours.logits.numpy(), strict=True):
        exact = tiny.model(torch.tensor([[*prompt, *tokens[:-1]]])).logits[0].numpy()
        np.testing.assert_array_equal(tokens, exact[len(prompt) - 1 :].argmax(-1))
        np.testing.assert_allclose(logits, exact[-1], 0, exact.std() * 1e-4)


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_scaling": LLAMA3_ROPE, "tie_word_embeddings": True},
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        {"model_type": "mistral"},
        {"model_type": "qwen2"},
        {"num_key_value_heads": 6, "head_dim": 24},
    ],
    ids=["llama3", "linear_rope", "mistral", "qwen2", "own_head_dim"],
)
def test_the_family(stream, tmp_path, settings):
    theirs = saved_model(tmp_path, **settings)
    assert_same_logits(llama.Llama(stream, Checkpoint(tmp_path), "f32", 41), theirs, [40, 41])


@pytest.mark.parametrize("act_order", [False, True])
def test_a_gptq_checkpoint_runs_as_stored(stream, tmp_path, rng, act_order):
    def packed(codes):
        """Eight rows to a word, the first in the lowest bits."""
        return sum(codes[i::8].astype(np.uint32) << 4 * i for i in range(8)).view(np.int32)

    theirs = saved_model(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name, layer in linear_layers(theirs)[:-1]:
        outputs, inputs = tensors.pop(f"{name}.weight").shape
        codes = rng.integers(0, 16, (inputs, outputs))
        zeros = rng.integers(6, 10, (inputs // 64, outputs))
        groups = np.arange(inputs, dtype=np.int32) // 64
        if act_order:  # Layers that read one input share its order.
            np.random.default_rng(name.count("mlp") + name.count("o_proj") * 2).shuffle(groups)
        scales = rng.uniform(0.01, 0.03, zeros.shape).astype(np.float16)
        tensors[f"{name}.qweight"] = packed(codes)
        tensors[f"{name}.qzeros"] = packed(zeros.T - 1).T.copy()
        tensors[f"{name}.scales"] = scales
        tensors[f"{name}.g_idx"] = groups
        weights = (codes - zeros[groups]) * scales[groups]
        layer.weight.copy_(torch.from_numpy(weights.T))
    save_file(tensors, tmp_path / "model.safetensors")
    files = Checkpoint(tmp_path, {"quant_method": "gptq", "bits": 4, "group_size": 64})
    assert (files.layer("model.layers.1.mlp.up_proj").input_order is not None) == act_order
    assert_same_logits(llama.Llama(stream, files, "f32", 21), theirs, [20, 21])


def test_layers_of_one_stack_may_be_stored_differently(stream, tmp_path, rng):
    theirs = saved_model(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name, bits in [("q_proj", 4), ("k_proj", 8)]:
        name = f"model.layers.1.self_attn.{name}"
        outputs, inputs = tensors.pop(f"{name}.weight").shape
        parts, weights = random_gptq(rng, np.arange(inputs) // 64, outputs, bits, sym=True)
        parts["scales"] = parts["scales"].astype(np.float32) / 2**bits
        tensors |= {f"{name}.{part}": array for part, array in parts.items()}
        theirs.get_submodule(name).weight.copy_(torch.from_numpy(weights / 2**bits))
    save_file(tensors, tmp_path / "model.safetensors")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 64}
    files = Checkpoint(tmp_path, settings | {"dynamic": {"+:.*k_proj": {"bits": 8}}})
    assert_same_logits(llama.Llama(stream, files, "f32", 21), theirs, [20, 21])


@pytest.mark.parametrize("dropped", [None, "model.embed_tokens.weight"])
def test_a_stored_head_is_used_though_the_config_ties_it(stream, tmp_path, dropped):
    saved_model(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors.pop(dropped, None)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    assert_same_logits(llama.Llama(stream, Checkpoint(tmp_path), "f32", 21), theirs, [20, 21])


def test_the_text_equals_that_of_transformers_and_needs_no_torch(tiny):
    tokens = tiny.model.generate(torch.tensor([[3, 1, 4]]), max_new_tokens=70, do_sample=False)
    without_torch = (
        "import runpy, sys; sys.modules['torch'] = sys.modules['transformers'] = None; "
        f"runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"
    )
    options = ["--model", tiny.folder, "--prompt", "w3 w1 w4", "--max-tokens", "70"]
    command = [sys.executable, "-c", without_torch, *options]
    output = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert output[0] == " ".join(f"w{token}" for token in tokens[0])
    assert "tokens per second" in output[-1]


def test_a_full_context_is_refused(stream, tiny):
    model = llama.Llama(stream, tiny.files, "f32", 4)
    model.feed([[1, 2, 3]])
    with pytest.raises(ValueError, match="2 tokens after 3: the context is 4"):
        model.feed([[4, 5]])
    with pytest.raises(ValueError, match="2 prompts for a batch of 1"):
        model.feed([[4], [5]])
    with pytest.raises(ValueError, match="filled the context of 4"):
        list(model.generate([[4]], 2))


@pytest.fixture
def command(tiny, tmp_path, engine, monkeypatch, capsys):
    """Runs main() on a copy of the tiny model, and returns all that it said."""
    shutil.copytree(tiny.folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dnnpy.Engine", lambda: engine)

    def run(*options):
        monkeypatch.setattr(sys, "argv", ["llama.py", "--model", ".", "--prompt", "w3", *options])
        try:
            llama.main()
        except SystemExit as stop:
            return f"failed: {capsys.readouterr().err}{stop.code}"
        return capsys.readouterr().out

    return run


def test_it_stops_at_the_end_token(command):
    words = command("--max-tokens", "5").splitlines()[0].split()
    settings = json.dumps({"eos_token_id": [int(words[2][1:]), 200]}, indent=1)
    Path("generation_config.json").write_text(settings, "utf-8-sig", newline="\r\n")
    assert command("--max-tokens", "5").splitlines()[0].split() == words[:3]
    short, other = command("--max-tokens", "5", "--prompt", "w9 w8").split("\n\n")[:2]
    assert short.split() == words[:3]
    assert other.startswith("w9 w8 ") and len(other.split()) == 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--prompt", " "], "--prompt ' ' holds no token"),
        (["--prompt", "w3 \udcff"], "not valid UTF-8"),
        (["--prompt", "w200"], "token 200 is not among the model's 200"),
        (["--max-tokens", "0"], "--max-tokens is 0"),
        (["--max-tokens", "512"], "513 tokens; the limit is 512"),
        (["--model", "model.safetensors"], "not a file"),
        (["--model", "./no/such/folder"], "there is no such folder"),
    ],
)
def test_bad_options_are_named(command, options, message):
    assert message in command(*options)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_damaged_or_missing_file_is_named(command, name):
    Path(name).write_bytes(Path(name).read_bytes()[:-20])
    assert name in command()
    Path(name).unlink()
    assert name.removeprefix("model") in command()


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.0.self_attn.o_proj.bias",
        "model.layers.1.mlp.up_proj.weight_scale",
        "model.norm.bias",
    ],
)
def test_a_tensor_that_would_change_the_result_is_refused(command, name):
    extra = {name: np.ones(192, np.float32)}
    save_file(load_file("model.safetensors") | extra, "model.safetensors")
    assert name in command()


def test_harmless_tensors_change_nothing(command):
    text = command("--max-tokens", "3").splitlines()[0]
    extra = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16, np.float32),
        "model.layers.0.self_attn.k_scale": np.ones(1, np.float32),
    }
    save_file(load_file("model.safetensors") | extra, "model.safetensors")
    assert command("--max-tokens", "3").splitlines()[0] == text


def test_mistral_has_a_window_unless_it_is_null():
    config = SIZES | {"model_type": "mistral", "max_position_embeddings": 8192}
    window = transformers.MistralConfig().sliding_window
    assert llama.read_config(config | {"sliding_window": None}, window + 1).hidden_size == 192
    with pytest.raises(ValueError, match=f"the limit is {window}"):
        llama.read_config(config, window + 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_type is 'yarn'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "positive factor, not None"),
        ({"model_type": "mistral", "sliding_window": 16}, "41 tokens; the limit is 16"),
        ({"model_type": "mistral", "sliding_window": 16, "use_sliding_window": False}, "is 16"),
        ({"rope_scaling": {"type": "linear", "rope_type": "yarn", "factor": 2}}, "is 'yarn'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "is 'full_attention'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"is_causal": False}, "is_causal is False"),
        ({"hidden_size": None}, "positive hidden_size, not None"),
        ({"hidden_size": 64}, "an embedding has shape (192,), but config.json calls for (64,)"),
        ({"num_key_value_heads": 4}, "must divide"),
        ({"num_hidden_layers": 3}, "no tensor 'model.layers.2.input_layernorm.weight'"),
        ({"intermediate_size": 8}, "up_proj has shape (640, 192), but config.json calls for (16,"),
    ],
)
def test_a_model_that_it_cannot_run_is_refused(command, change, message):
    config = Path("config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert message in command()
