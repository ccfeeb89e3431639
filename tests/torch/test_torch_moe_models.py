"""DnnpyConfig on tiny mixtures of experts, judged by transformers with the same rounded weights."""

import copy
import json
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from checkpoint_harness import AWQ, GPTQ, random_gptq
from model_harness import awq_layer, load
from safetensors.numpy import load_file, save_file
from torch_harness import GROUP, INPUTS, on_each_device
from transformers import AutoModelForCausalLM

import dnnpy as dnn
from dnnpy.checkpoints import Checkpoint, quantize
from dnnpy.torch import DnnpyConfig, Experts, Linear

COUNT, WIDTH = 4, 96
SIZES = {"hidden_size": INPUTS, "intermediate_size": WIDTH, "moe_intermediate_size": WIDTH}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 32, "vocab_size": 64}
SIZES |= {"num_local_experts": COUNT, "num_experts_per_tok": 2, "num_hidden_layers": 1}
SIZES |= {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0, "initializer_range": 0.1}
STORED = {
    "mixtral": ("model.layers.0.block_sparse_moe.experts", ("w1", "w3", "w2")),
    "qwen3_moe": ("model.layers.0.mlp.experts", ("gate_proj", "up_proj", "down_proj")),
    "gpt_oss": ("model.layers.0.mlp.experts", ("gate_proj", "up_proj", "down_proj")),
}
EXPERTS = "model.layers.0.mlp.experts"
TOKENS = torch.tensor([[5, 60, 17], [2, 33, 8]])


def float_model(kind, folder, **changes):
    torch.manual_seed(0)
    own = {"swiglu_limit": 1.5} if kind == "gpt_oss" else {}  # So low that it bites.
    config = transformers.AutoConfig.for_model(kind, **SIZES | own | changes)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.3)
    model.save_pretrained(folder)
    return model


def rounded_like(model, reference):
    for name, module in model.named_modules():
        matrices = [reference.get_submodule(name).weight] if isinstance(module, Linear) else []
        if isinstance(module, Experts):
            own = reference.get_submodule(name)
            matrices = [
                w.T if own.is_transposed else w for w in (*own.gate_up_proj, *own.down_proj)
            ]
        for weight in matrices:
            weight.copy_(torch.tensor(quantize(weight.numpy(), "u4", GROUP).dequantize()))
    return reference


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits.cpu()


def assert_same_logits(model, reference):
    assert isinstance(model.get_submodule(EXPERTS), Experts)
    torch.testing.assert_close(logits(model), logits(copy.deepcopy(reference).double()).float())


@on_each_device
@pytest.mark.parametrize("kind", STORED)
def test_a_model_is_quantized_as_it_loads_and_saves_the_same(tmp_path, device, kind):
    reference = float_model(kind, tmp_path)
    model = load(tmp_path, device=device)
    assert_same_logits(model, rounded_like(model, reference))
    assert {t.device.type for t in (*model.parameters(), *model.buffers())} == {device}
    assert all(parameter.ndim < 3 for parameter in model.parameters())
    state = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(state, dict(reference.state_dict()), rtol=0, atol=0)

    model.save_pretrained(saved := tmp_path / "saved", max_shard_size="40KB")
    holder, names = STORED[kind]
    assert {f"{holder}.{i}.{n}" for i in range(COUNT) for n in names} < {*Checkpoint(saved).layers}
    again = load(saved, DnnpyConfig(), device)
    again.save_pretrained(twice := tmp_path / "twice")
    assert sorted(Checkpoint(twice).names) == sorted(Checkpoint(saved).names)
    again.load_state_dict(model.state_dict())
    for same in (again, load(twice, device=device), pickle.loads(pickle.dumps(again))):
        assert torch.equal(logits(same), logits(model))


def test_compressed_tensors_decodes_each_expert_that_is_saved(tmp_path):
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    reference = float_model("mixtral", tmp_path)
    rounded_like(model := load(tmp_path), reference)
    model.save_pretrained(tmp_path / "saved")
    stored = {
        n: torch.tensor(a) for n, a in load_file(tmp_path / "saved/model.safetensors").items()
    }
    experts, (holder, names) = reference.get_submodule(EXPERTS), STORED["mixtral"]
    for i in range(COUNT):
        for name, weight in zip(
            names, (*experts.gate_up_proj[i].chunk(2), experts.down_proj[i]), strict=True
        ):
            codes, zeros, scales = (
                stored[f"{holder}.{i}.{name}.weight_{part}"]
                for part in ("packed", "zero_point", "scale")
            )
            codes = helpers.unpack_from_int32(codes, 4, weight.shape).unflatten(1, (-1, GROUP))
            zeros = helpers.unpack_from_int32(zeros, 4, scales.shape, packed_dim=0)
            assert torch.equal(
                ((codes - zeros[..., None]) * scales[..., None].float()).flatten(1), weight
            )
    assert holder.replace("experts", "gate") in model.config.quantization_config["ignore"]


def gptq_layer(rng, outputs, inputs, is_act_order=False):
    groups = np.arange(inputs) // GROUP
    tensors, weight = random_gptq(rng, rng.permutation(groups) if is_act_order else groups, outputs)
    return tensors | {"scales": tensors["scales"] / 8, "bias": np.zeros(outputs, "f2")}, weight / 8


def fp8_layer(rng, outputs, inputs):
    """Blocks of 64 leave partial ones along the width."""
    weight = rng.normal(0, 50, (outputs, inputs)).astype(ml_dtypes.float8_e4m3fn)
    scales = rng.random((2, 2), "f4") / 300
    floats = weight.astype("f4") * np.kron(scales, np.ones((64, 64), "f4"))[:outputs, :inputs]
    return {"weight": weight, "weight_scale_inv": scales}, floats


def rewrite(folder, arrays, settings=None):
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    save_file(arrays, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | ({"quantization_config": settings} if settings else {}))
    )
    return arrays


def save_quantized(folder, rng, kind, make, settings, **changes):
    """Returns the float model, as transformers itself stacks the dequantized experts."""
    float_model(kind, folder, **changes)
    floats, arrays = load_file(folder / "model.safetensors"), {}
    for name, array in floats.items():
        if ".experts." in name:
            tensors, weight = make(rng, *array.shape)
            arrays |= {name.removesuffix("weight") + part: a for part, a in tensors.items()}
            floats[name] = weight.astype("f4")
        else:
            arrays[name] = array
    rewrite(folder, floats)
    reference = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    return copy.deepcopy(reference), rewrite(folder, arrays, settings)


@on_each_device
@pytest.mark.parametrize(
    ("kind", "make", "settings"),
    [
        ("mixtral", gptq_layer, GPTQ),
        ("qwen3_moe", awq_layer, AWQ),
        ("qwen3_moe", fp8_layer, {"quant_method": "fp8", "weight_block_size": [64, 64]}),
    ],
)
def test_quantized_experts_load_as_they_are(
    tmp_path, rng, monkeypatch, device, kind, make, settings
):
    reference, _ = save_quantized(tmp_path, rng, kind, make, settings)
    monkeypatch.delattr(dnn.checkpoints.QuantizedWeights, "dequantize")
    monkeypatch.delattr(dnn.torch._packing, "dequantize")
    monkeypatch.delattr(transformers.core_model_loading.MergeModulelist, "convert")
    assert_same_logits(load(tmp_path, DnnpyConfig(), device), reference)
    base = transformers.AutoModel.from_pretrained(tmp_path, quantization_config=DnnpyConfig())
    assert isinstance(base.layers[0].mlp.experts, Experts)


@on_each_device
def test_gpt_osss_mxfp4_loads_as_it_is(tmp_path, rng, device):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    reference, arrays = float_model("gpt_oss", tmp_path), load_file(tmp_path / "model.safetensors")
    for name in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
        _, inputs, outputs = arrays.pop(name).shape
        blocks = rng.integers(0, 256, (COUNT, outputs, inputs // 32, 16), np.uint8)
        scales = rng.integers(120, 124, blocks.shape[:3], np.uint8)
        arrays |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales))
        reference.get_parameter(name).copy_(floats)
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    rewrite(tmp_path, arrays, settings)
    model = load(tmp_path, DnnpyConfig(), device)
    assert_same_logits(model, reference)
    assert model.get_submodule(EXPERTS).descriptors[0].args["weights"].dtype == "f4_e2m1"
    with pytest.raises(dnn.Unimplemented, match=rf"{EXPERTS}\.0\.gate_proj: f4_e2m1 .* no int32"):
        model.save_pretrained(tmp_path / "saved")
    del arrays[f"{EXPERTS}.down_proj_bias"]
    rewrite(tmp_path, arrays)
    with pytest.raises(dnn.InvalidArguments, match=f"{EXPERTS}: .* lacks a bias of down_proj"):
        load(tmp_path)


def test_skipped_and_unknown_experts_keep_their_floats(tmp_path):
    for changes, skip, kinds in [
        ({"num_hidden_layers": 2}, "*.1.mlp.experts", [True, False]),
        ({"hidden_act": "relu"}, (), [False]),
    ]:
        reference = float_model("mixtral", tmp_path, **changes)
        model = load(tmp_path, DnnpyConfig(skip=skip))
        model.save_pretrained(tmp_path / "saved")
        for same in (model, load(tmp_path / "saved")):
            assert [isinstance(x.mlp.experts, Experts) for x in same.model.layers] == kinds
            assert torch.equal(logits(same), logits(model))
        torch.testing.assert_close(
            logits(model), logits(rounded_like(model, reference).double()).float()
        )


def test_what_cannot_be_loaded_is_refused_by_name(tmp_path, rng):
    def refused(message, **options):
        with pytest.raises(dnn.Error, match=message):
            load(tmp_path, **options)

    save_quantized(tmp_path, rng, "qwen3_moe", awq_layer, AWQ, hidden_act="relu")
    refused(rf"{EXPERTS}\.0\.down_proj: it is stored quantized, .* experts that dnnpy knows")
    float_model("gpt_oss", tmp_path)
    arrays, name = load_file(tmp_path / "model.safetensors"), f"{EXPERTS}.down_proj"
    arrays[name] = arrays[name].astype(ml_dtypes.float8_e4m3fn)
    rewrite(tmp_path, arrays | {f"{name}_scale": np.ones(COUNT, "f4")}, {"quant_method": "fp8"})
    refused(f"{name}: it is stored quantized, with {name}_scale")
    save_quantized(tmp_path, rng, "qwen3_moe", lambda *a: gptq_layer(*a, True), GPTQ)
    refused(f"{EXPERTS}: .*act-order")
    _, arrays = save_quantized(tmp_path, rng, "qwen3_moe", awq_layer, AWQ)
    refused(f"{EXPERTS}: skip names it", config=DnnpyConfig(skip="*.experts"))
    rewrite(tmp_path, {name: a for name, a in arrays.items() if ".2.up_proj" not in name})
    refused(rf"lacks {EXPERTS}\.2\.up_proj")
    rewrite(tmp_path, arrays | {name.replace(".3.", ".4."): a for name, a in arrays.items()})
    refused(rf"also has {EXPERTS}\.4\.down_proj")

    float_model("qwen3_moe", tmp_path)
    arrays = load_file(tmp_path / "model.safetensors")
    refused(f"{EXPERTS}: device_map puts it on 'disk'", device={EXPERTS: "disk", "": "cpu"})
    rewrite(tmp_path, {name: a for name, a in arrays.items() if "down_proj" not in name})
    refused(f"{EXPERTS}: the checkpoint lacks its down_proj")
    rewrite(tmp_path, {name: a for name, a in arrays.items() if ".3." not in name})
    refused(rf"{EXPERTS}: down_proj is \[4, 128, 96\], but the checkpoint has \[3,")


@on_each_device
def test_lora_trains_through_the_experts(tmp_path, device):
    peft = pytest.importorskip("peft")
    reference = float_model("mixtral", tmp_path)
    model, gradients = load(tmp_path, device=device), []
    for base in (model, rounded_like(model, reference)):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        lora = peft.get_peft_model(base, config)
        lora(TOKENS.to(base.device), labels=TOKENS.to(base.device)).loss.backward()
        gradients.append({n: p.grad.cpu() for n, p in lora.named_parameters() if p.requires_grad})
    assert len(gradients[0]) == 4
    torch.testing.assert_close(*gradients)


@on_each_device
def test_a_model_compiles_whole_with_a_static_cache(tmp_path, device):
    reference = float_model("qwen3_moe", tmp_path)
    model = load(tmp_path, device=device)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    expected = rounded_like(model, reference).generate(TOKENS, **options)
    if device == "cpu":  # On a GPU, generate compiles it.
        model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    result = model.generate(TOKENS.to(device), cache_implementation="static", **options)
    assert torch.equal(result.cpu(), expected)
