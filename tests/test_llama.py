"""examples/llama.py on tiny random models, against transformers."""

import copy
import itertools
import json
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from dnnpy import Stream
from dnnpy.checkpoints import Checkpoint

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

ROOT = Path(__file__).parents[1]
SCRIPT = ROOT / "examples/llama.py"
llama = SimpleNamespace(**runpy.run_path(str(SCRIPT)))

SIZES = {
    "vocab_size": 200,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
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
    folder = tmp_path_factory.mktemp("tiny")
    return SimpleNamespace(model=saved_model(folder), folder=folder, files=Checkpoint(folder))


def linear_layers(model):
    return [item for item in model.named_modules() if isinstance(item[1], torch.nn.Linear)]


def assert_same_logits(ours, theirs, ends):
    """Feeds TOKENS in pieces that stop at `ends`."""
    exact = theirs(torch.tensor([TOKENS[: ends[-1]]])).logits[0].numpy()
    tolerance = exact.std() * {"f32": 1e-4, "f16": 2e-2}[ours.dtype]
    for start, end in itertools.pairwise([0, *ends]):
        np.testing.assert_allclose(ours.feed(TOKENS[start:end]), exact[end - 1], 0, tolerance)


@pytest.mark.parametrize("weights", ["f32", "f16", "s8", "u4"])
def test_logits_equal_those_of_the_same_rounded_weights(stream, tiny, weights):
    theirs = copy.deepcopy(tiny.model)
    for name, layer in linear_layers(theirs):
        if weights == "f16":
            layer.weight.copy_(layer.weight.half())
        elif weights != "f32":
            rounded = llama.quantized(tiny.files, [name], weights).dequantize()
            layer.weight.copy_(torch.from_numpy(rounded))
    ours = llama.Llama(stream, tiny.files, weights, len(TOKENS))
    assert_same_logits(ours, theirs, [5, 6, 63, 64, 65, 66, 268, 269, 270])


@pytest.mark.parametrize("weights", ["f32", "u4"])
def test_nothing_is_built_or_allocated_after_the_first_token(engine, tiny, weights):
    tokens = llama.Llama(Stream(engine), tiny.files, weights, 512).generate([7], 512)
    next(tokens)
    before = engine.programs_built, engine.buffers_allocated
    assert len(list(tokens)) == 511
    assert (engine.programs_built, engine.buffers_allocated) == before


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
        {"num_key_value_heads": 4, "head_dim": 24},
    ],
    ids=["llama3", "linear_rope", "mistral", "qwen2", "own_head_dim"],
)
def test_the_family(stream, tmp_path, settings):
    theirs = saved_model(tmp_path, **settings)
    assert_same_logits(llama.Llama(stream, Checkpoint(tmp_path), "f32", 41), theirs, [40, 41])


def test_a_gptq_checkpoint_runs_as_stored(stream, tmp_path, rng):
    from safetensors.numpy import load_file, save_file

    def packed(codes):
        """Eight rows to a word, the first in the lowest bits."""
        return sum(codes[i::8].astype(np.uint32) << 4 * i for i in range(8)).view(np.int32)

    theirs = saved_model(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name, layer in linear_layers(theirs)[:-1]:
        outputs, inputs = tensors.pop(f"{name}.weight").shape
        codes = rng.integers(0, 16, (inputs, outputs))
        zeros = rng.integers(6, 10, (inputs // 128, outputs))
        scales = rng.uniform(0.01, 0.03, zeros.shape).astype(np.float16)
        tensors[f"{name}.qweight"] = packed(codes)
        tensors[f"{name}.qzeros"] = packed(zeros.T - 1).T.copy()
        tensors[f"{name}.scales"] = scales
        weights = (codes - zeros.repeat(128, 0)) * scales.repeat(128, 0)
        layer.weight.copy_(torch.from_numpy(weights.T))
    save_file(tensors, tmp_path / "model.safetensors")
    files = Checkpoint(tmp_path, {"quant_method": "gptq", "bits": 4, "group_size": 128})
    assert_same_logits(llama.Llama(stream, files, "f32", 21), theirs, [20, 21])


def test_the_text_equals_that_of_transformers_and_needs_no_torch(tiny):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(200)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tiny.folder / "tokenizer.json"))
    tokens = tiny.model.generate(torch.tensor([[3, 1, 4]]), max_new_tokens=70, do_sample=False)
    without_torch = (
        "import runpy, sys; sys.modules['torch'] = sys.modules['transformers'] = None; "
        f"runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"
    )
    options = ["--model", tiny.folder, "--prompt", "w3 w1 w4", "--max-tokens", "70"]
    command = [sys.executable, "-c", without_torch, *options]
    output = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert output[0] == tokenizer.decode(tokens[0].tolist())
    assert "tokens per second" in output[-1]


def test_a_full_context_is_refused(stream, tiny):
    model = llama.Llama(stream, tiny.files, "f32", 4)
    model.feed([1, 2, 3])
    with pytest.raises(ValueError, match="2 tokens after 3: the context is 4"):
        model.feed([4, 5])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_type is 'yarn'"),
        ({"sliding_window": 16}, "100 tokens; the limit is 16"),
        ({"hidden_size": None}, "lacks hidden_size"),
    ],
)
def test_a_model_that_it_cannot_run_is_refused(tiny, change, message):
    config = json.loads((tiny.folder / "config.json").read_text())
    with pytest.raises(ValueError, match=message):
        llama.read_config(config | change, 100)
