"""DnnpyConfig on tiny random models, judged by float models with the same rounded weights."""

import copy
import json
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from checkpoint_harness import random_gptq
from model_harness import auto, awq_layer, load
from safetensors.numpy import save_file
from torch_harness import GROUP, INPUTS, OUTPUTS, on_each_device
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

import dnnpy as dnn
from dnnpy.checkpoints import Checkpoint, quantize
from dnnpy.torch import DnnpyConfig, Linear, _transformers, replace_linears

SIZES = {"hidden_size": INPUTS, "vocab_size": OUTPUTS, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "bos_token_id": 1, "eos_token_id": 1}
CONFIGS = {
    "llama": transformers.LlamaConfig(**SIZES, intermediate_size=OUTPUTS, num_key_value_heads=2),
    "gpt2": transformers.GPT2Config(**SIZES, n_inner=OUTPUTS, n_positions=16),
    "bert": transformers.BertConfig(**SIZES, intermediate_size=OUTPUTS),
}
TOKENS = torch.tensor([[5, 60, 17], [2, 33, 8]])
DOWN = "model.layers.0.mlp.down_proj"


def float_model(kind, folder=None, **changes):
    torch.manual_seed(0)
    config = copy.deepcopy(CONFIGS[kind])
    config.update(changes)
    model = auto(kind).from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.1)
    if folder:
        model.save_pretrained(folder)
    return model


def swapped(model):
    return [name for name, module in model.named_modules() if isinstance(module, Linear)]


def round_weights(model, names, dtype="u4", group_size=GROUP):
    for module in map(model.get_submodule, names):
        weight = module.weight.T if isinstance(module, Conv1D) else module.weight
        weight.copy_(torch.tensor(quantize(weight.numpy(), dtype, group_size).dequantize()))
    return model


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits.cpu()


def assert_same_logits(model, reference):
    expected = logits(copy.deepcopy(reference).double())
    torch.testing.assert_close(logits(model), expected.float())


@on_each_device
@pytest.mark.parametrize(("kind", "count"), [("llama", 7), ("gpt2", 4), ("bert", 7)])
def test_a_model_is_quantized_as_it_loads_and_saves_the_same(tmp_path, device, kind, count):
    reference = float_model(kind, tmp_path)
    model = load(tmp_path, device=device, kind=kind)
    assert len(swapped(model)) == count
    assert {t.device.type for t in (*model.parameters(), *model.buffers())} == {device}
    assert_same_logits(model, round_weights(reference, swapped(model)))
    state = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(state, dict(reference.state_dict()), rtol=0, atol=0)

    model.save_pretrained(saved := tmp_path / "saved", max_shard_size="40KB")
    assert sorted(Checkpoint(saved).layers) == sorted(swapped(model))
    again = load(saved, DnnpyConfig(), device, kind)
    for same in (again, copy.deepcopy(again), pickle.loads(pickle.dumps(again))):
        assert torch.equal(logits(same), logits(model))


@pytest.mark.parametrize(
    "config", [DnnpyConfig("u4", 48, head="s8"), DnnpyConfig("s4", None, head="u8", skip="*.v_*")]
)
def test_compressed_tensors_reads_what_is_saved(tmp_path, config):
    pytest.importorskip("compressed_tensors")
    reference = float_model("llama", tmp_path)
    model = load(tmp_path, config)
    round_weights(reference, swapped(model)[:-1], config.weights, config.group_size)
    round_weights(reference, ["lm_head"], config.head, config.group_size)
    model.save_pretrained(saved := tmp_path / "saved")
    assert_same_logits(AutoModelForCausalLM.from_pretrained(saved), reference)
    assert_same_logits(load(saved), reference)


def test_one_layers_floats_exist_at_a_time(tmp_path, monkeypatch):
    float_model("llama", tmp_path)
    seen, real = [], _transformers.quantize

    def watched(weight, *arguments):
        assert not any(earlier() is not None for earlier in seen)
        seen.append(weakref.ref(weight))
        return real(weight, *arguments)

    monkeypatch.setattr(_transformers, "quantize", watched)
    load(tmp_path)
    assert len(seen) == 7


def gptq_layer(rng, outputs, inputs):
    tensors, weight = random_gptq(rng, rng.permutation(np.arange(inputs) // GROUP), outputs)
    # A power of two keeps the activations of ordinary size. Writers add a bias of zeros.
    scales = tensors["scales"].astype(np.float32) / 16
    return tensors | {"scales": scales, "bias": np.zeros(outputs, np.float16)}, weight / 16


def save_quantized(folder, rng, make, settings):
    reference = float_model("llama")
    arrays = {name: tensor.numpy() for name, tensor in reference.state_dict().items()}
    for name in [name.removesuffix(".weight") for name in arrays if "_proj" in name]:
        tensors, weight = make(rng, *arrays.pop(f"{name}.weight").shape)
        arrays |= {f"{name}.{part}": np.ascontiguousarray(a) for part, a in tensors.items()}
        reference.get_submodule(name).weight.copy_(torch.tensor(weight))
    save_file(arrays, folder / "model.safetensors", {"format": "pt"})
    settings = {"bits": 4, "group_size": GROUP, **settings}
    config = reference.config.to_dict() | {"quantization_config": settings, "dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(config))
    return reference


@on_each_device
@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (awq_layer, {"quant_method": "awq"}),
        (gptq_layer, {"quant_method": "gptq", "desc_act": True}),
    ],
)
def test_quantized_checkpoints_load_as_they_are(tmp_path, rng, monkeypatch, device, make, settings):
    reference = save_quantized(tmp_path, rng, make, settings)
    monkeypatch.delattr(dnn.checkpoints.QuantizedWeights, "dequantize")
    monkeypatch.delattr(dnn.torch._packing, "dequantize")
    model = load(tmp_path, DnnpyConfig(), device)
    assert len(swapped(model)) == 7
    assert_same_logits(model, reference)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load(tmp_path / "saved", device=device)), logits(model))
    base = transformers.AutoModel.from_pretrained(tmp_path, quantization_config=DnnpyConfig())
    assert len(swapped(base)) == 7


def test_what_is_not_supported_names_the_layer_and_the_way_out(tmp_path, rng):
    model = float_model("llama", tie_word_embeddings=True)
    model.get_submodule(DOWN).weight[0, 0] = float("inf")
    model.save_pretrained(tmp_path)
    on_disk = {"model.layers": "disk", "": "cpu"}
    for options, message in [
        ({}, f"{DOWN}: weights must be finite.* name it in DnnpyConfig's skip"),
        ({"dtype": torch.float64}, r"q_proj: its dtype is torch.float64: load the model as"),
        ({"device": on_disk}, "q_proj: device_map puts it on 'disk'.* Change device_map"),
        ({"config": DnnpyConfig(head="u8")}, "lm_head: it shares .* leave head=None"),
        ({"config": DnnpyConfig(skip="fc")}, "skip='fc' matches the name of no"),
    ]:
        with pytest.raises(dnn.Error, match=message):
            load(tmp_path, **options)
    assert DOWN not in swapped(load(tmp_path, DnnpyConfig(skip=["*.down_proj"])))
    save_quantized(tmp_path, rng, awq_layer, {"quant_method": "awq", "bits": 3})
    with pytest.raises(dnn.Unimplemented, match=f"{DOWN}: .*bits=3 is not supported"):
        load(tmp_path)
    with pytest.raises(dnn.InvalidArguments, match="'f16' must be one of u4, s4"):
        DnnpyConfig("f16")


def test_a_new_head_stays_trainable_and_other_configs_are_left_to_transformers(tmp_path, rng):
    float_model("bert", tmp_path)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path, quantization_config=DnnpyConfig.from_dict(DnnpyConfig("u4", GROUP).to_dict())
    )
    assert len(swapped(model)) == 6
    assert model.classifier.weight.requires_grad
    save_quantized(tmp_path, rng, awq_layer, {"quant_method": "awq"})
    with pytest.raises(ValueError, match="quantized with AwqConfig"):
        load(tmp_path, transformers.FineGrainedFP8Config())


def test_a_swapped_head_can_be_tied_again():
    model, reference = float_model("gpt2"), float_model("gpt2", tie_word_embeddings=False)
    names = replace_linears(model, "u4", GROUP)
    assert names[-1] == "lm_head"
    model.get_input_embeddings().weight.mul_(2)
    model.tie_weights()
    reference.load_state_dict(float_model("gpt2").state_dict())
    reference.lm_head.weight.mul_(2)
    reference.get_input_embeddings().weight.mul_(2)
    assert_same_logits(model, round_weights(reference, names))


@on_each_device
def test_lora_trains_on_top_and_merges(tmp_path, device):
    peft = pytest.importorskip("peft")
    reference = float_model("llama", tmp_path)
    model = load(tmp_path, device=device)
    gradients, tuned = [], []
    for base in (model, round_weights(reference, swapped(model))):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        tuned.append(lora := peft.get_peft_model(base, config))
        lora(TOKENS.to(base.device), labels=TOKENS.to(base.device)).loss.backward()
        gradients.append({n: p.grad.cpu() for n, p in lora.named_parameters() if p.requires_grad})
    assert len(gradients[0]) == 14
    torch.testing.assert_close(*gradients)
    ours, theirs = (lora.merge_and_unload().get_submodule(DOWN).weight.cpu() for lora in tuned)
    assert (ours - theirs).abs().max() <= (theirs.max() - theirs.min()) / 15 / 2


@on_each_device
def test_a_model_compiles_whole_with_a_static_cache(tmp_path, device):
    reference = float_model("llama", tmp_path)
    model = load(tmp_path, device=device)
    round_weights(reference, swapped(model))
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    expected = reference.generate(TOKENS, **options)
    if device == "cpu":  # On a GPU, generate compiles it.
        model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    result = model.generate(TOKENS.to(device), cache_implementation="static", **options)
    assert torch.equal(result.cpu(), expected)


def test_two_processes_give_the_single_processs_logits(tmp_path, rng):
    reference = save_quantized(
        tmp_path, rng, gptq_layer, {"quant_method": "gptq", "desc_act": True}
    )
    example = Path(__file__).parents[2] / "examples" / "tensor_parallel.py"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    arguments = [
        "--model",
        tmp_path,
        "--device",
        "cpu",
        "--token-ids",
        *map(str, TOKENS[0].tolist()),
    ]
    subprocess.run([*launcher, example, *arguments, "--logits", tmp_path / "out"], check=True)
    for single in (load(tmp_path), reference):
        torch.testing.assert_close(torch.load(tmp_path / "out")[0], logits(single)[0])
