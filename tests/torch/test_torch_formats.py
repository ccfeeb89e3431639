"""K-quants, fp8, fp4 and NF4 in dnnpy.torch, and its fpmath."""

import copy
import json
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from checkpoint_harness import random_gguf, save_folder
from runtime_harness import DATA
from safetensors.numpy import load_file, save_file
from torch_harness import INPUTS, OUTPUTS, assert_product, inputs, on_each_device, random_layer

import dnnpy as dnn
from dnnpy.checkpoints import Checkpoint, from_gguf
from dnnpy.torch import DnnpyConfig, Linear, replace_linears

DOWN = "model.layers.0.mlp.down_proj"
SIZES = {"hidden_size": 6, "intermediate_size": INPUTS, "vocab_size": 8, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 1}


@on_each_device
@pytest.mark.parametrize("kind", ["Q4_K", "Q5_1", "IQ4_XS"])
def test_gguf_weights_keep_their_values_in_every_form(rng, device, kind):
    stored, floats = random_gguf(rng, kind, (OUTPUTS, 768))
    layer, weight = Linear(from_gguf(*stored)).to(device), torch.tensor(floats)
    x = torch.randn(3, 768, device=device)
    assert_product(layer(x), x, weight.double())
    other = Linear(from_gguf(*random_gguf(rng, kind, (OUTPUTS, 768))[0])).to(device)
    other.load_state_dict(layer.state_dict())
    for same in (layer, other, pickle.loads(pickle.dumps(layer))):
        assert torch.equal(same.weight.cpu(), weight)
    for dim in (0, 1):
        assert torch.equal(layer.shard(dim, 1, 2).weight.cpu(), weight.chunk(2, dim)[1])


def fp8(rng):
    weight = rng.normal(0, 50, (6, INPUTS)).astype(ml_dtypes.float8_e4m3fn)
    scales = rng.random((2, 2), "f4") / 50
    floats = weight.astype("f4") * np.kron(scales, np.ones((4, 96), "f4"))[:6, :INPUTS]
    settings = {"quant_method": "fp8", "weight_block_size": [4, 96]}
    return {"weight": weight, "weight_scale_inv": scales}, settings, floats


def nvfp4(rng):
    codes = rng.integers(0, 16, (6, INPUTS), np.uint8)
    scales = rng.uniform(1, 400, (6, INPUTS // 16)).astype(ml_dtypes.float8_e4m3fn)
    tensors = {"weight_packed": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": scales}
    tensors["weight_global_scale"] = np.array([512], "f4")
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "float", "group_size": 16}}
    settings = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}
    floats = codes.view(ml_dtypes.float4_e2m1fn).astype("f4") * scales.astype("f4").repeat(16, 1)
    return tensors, settings | {"config_groups": {"g": group}}, floats / 512


def nf4(rng):
    stored = load_file(DATA / "nf4-bitsandbytes-0.51.safetensors")
    tensors = {n.removeprefix("plain."): a for n, a in stored.items() if n.startswith("plain.")}
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return tensors, settings.to_dict(), stored["expected_plain"]


@on_each_device
@pytest.mark.parametrize("make", [fp8, nvfp4, nf4])
def test_a_checkpoint_loads_as_it_is(tmp_path, rng, device, make):
    tensors, settings, floats = make(rng)
    reference = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**SIZES))
    reference.requires_grad_(False).get_submodule(DOWN).weight.copy_(torch.tensor(floats))
    arrays = {name: t.numpy() for name, t in reference.state_dict().items() if DOWN not in name}
    arrays |= {f"{DOWN}.{part}": array for part, array in tensors.items()}
    save_file(arrays, tmp_path / "model.safetensors", {"format": "pt"})
    config = reference.config.to_dict() | {"quantization_config": settings, "dtype": "float32"}
    (tmp_path / "config.json").write_text(json.dumps(config))

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path,
        quantization_config=DnnpyConfig(fpmath="strict"),
        device_map=device,
        output_loading_info=True,
    )
    assert not any(report.values()), report
    layer, tokens = model.get_submodule(DOWN), torch.tensor([[1, 5, 2]])
    assert isinstance(layer, Linear) and torch.equal(layer.weight.cpu(), torch.tensor(floats))
    assert torch.equal(layer.shard(0, 1, 2).weight.cpu(), torch.tensor(floats[3:]))
    torch.testing.assert_close(model(tokens.to(device)).logits.cpu(), reference(tokens).logits)
    with pytest.raises(dnn.Unimplemented, match=f"{DOWN}: .*no int32 format"):
        model.save_pretrained(tmp_path / "saved")


def test_a_tensor_of_experts_is_not_left_out_silently(tmp_path):
    tensors = {"up_blocks": np.ones((2, 3, 1, 16), "u1"), "up_scales": np.ones((2, 3, 1), "u1")}
    checkpoint = Checkpoint(save_folder(tmp_path, {"e": tensors}, {"quant_method": "mxfp4"}))
    with pytest.raises(dnn.Unimplemented, match=r"e\.up: it holds all experts"):
        replace_linears(torch.nn.Sequential(torch.nn.Linear(2, 2)), checkpoint)
    assert (Linear(checkpoint.experts("e.up")[1]).weight[:, 0] == 2.0**-127).all()


def test_fpmath_stays_with_the_layer(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(INPUTS, OUTPUTS))
    replace_linears(model, "u4", fpmath="tf32")
    layer, (strict, weight, bias) = model[0].bfloat16(), random_layer("cpu")
    layer.load_state_dict(strict.state_dict())
    strict.load_state_dict(layer.state_dict())
    assert strict.descriptor.attr.fpmath == "strict"
    assert_product(layer(x := inputs("cpu", 3)), x, weight, bias, rounds_weights=True)
    for same in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert same.descriptor.attr.fpmath == same.shard(0, 0, 2).descriptor.attr.fpmath == "tf32"

    auto = transformers.AutoModelForCausalLM
    auto.from_config(transformers.LlamaConfig(**SIZES)).save_pretrained(tmp_path)
    model = auto.from_pretrained(tmp_path, quantization_config=DnnpyConfig(fpmath="s8"))
    assert model.get_submodule(DOWN).descriptor.attr.fpmath == "s8"
    with pytest.raises(dnn.InvalidArguments, match="fpmath='s4'"):
        DnnpyConfig(fpmath="s4")
