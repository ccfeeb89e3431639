"""GGUF's K-quants, fp8, fp4 and NF4, each judged by its own library."""

import json
import pickle

import attrs
import ml_dtypes
import numpy as np
import pytest
from checkpoint_harness import (
    GGUF_HALVES,
    check_exactly_on_device,
    describe,
    random_gguf,
    run,
    save_folder,
    save_gguf,
)
from numpy.testing import assert_allclose, assert_array_equal
from runtime_harness import DATA
from safetensors.numpy import load_file, save_file

import dnnpy as dnn
from dnnpy.checkpoints import Checkpoint, QuantizedWeights, from_gguf, quantize, stack

NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
NF4_FILE = DATA / "nf4-bitsandbytes-0.51.safetensors"
"""Three Linear4bit layers, and the last rows of what dequantize_4bit makes of each."""
BITS = {"Q5_0": 8.5, "Q5_1": 9, "Q2_K": 4.625, "Q3_K": 4.5625, "Q4_K": 4.625, "Q5_K": 8.625}
BITS |= {"Q6_K": 8.5625, "IQ4_NL": 4.5, "IQ4_XS": 4.3125}


@pytest.mark.parametrize("kind", GGUF_HALVES)
def test_gguf_types_give_the_very_values_and_stay_small(stream, rng, kind):
    stored, weights = random_gguf(rng, kind, (64, 512))
    layer = from_gguf(*stored)
    check_exactly_on_device(stream, layer, weights)
    pd = describe(stream.engine, layer, dnn.RUNTIME)
    assert not pd.impl.endswith(":ref")
    held = sum(desc.nbytes for name, desc in pd.args.items() if name.startswith("weights"))
    assert held * 8 / weights.size == BITS[kind]


def test_one_file_mixes_types_and_holds_experts(tmp_path, rng):
    made = {
        "blk.0.attn_q": random_gguf(rng, "Q4_K", (8, 256)),
        "blk.0.attn_v": random_gguf(rng, "Q6_K", (8, 256)),
        "blk.0.ffn_up_exps": random_gguf(rng, "Q5_K", (3, 4, 512)),
    }
    tensors = {f"{name}.weight": stored for name, (stored, _) in made.items()}
    tensors["blk.0.ffn_up_exps.bias"] = bias = rng.random((3, 4), "f4")
    checkpoint = Checkpoint(save_gguf(tmp_path / "m.gguf", tensors, heads=[2]))
    q, v, up = made
    assert (checkpoint.layers, checkpoint.expert_layers) == ((q, v), (up,))
    assert_array_equal(checkpoint.layer(q).dequantize(), made[q][1][[0, 2, 1, 3, 4, 6, 5, 7]])
    assert_array_equal(checkpoint.layer(v).dequantize(), made[v][1])
    assert_array_equal([expert.dequantize() for expert in checkpoint.experts(up)], made[up][1])
    assert_array_equal([expert.bias for expert in checkpoint.experts(up)], bias)
    with pytest.raises(dnn.InvalidArguments, match=r"read experts\('blk.0.ffn_up_exps'\)"):
        checkpoint.layer(up)
    with pytest.raises(dnn.InvalidArguments, match="no quantized tensor of experts"):
        checkpoint.experts(q)


def test_the_header_is_read_as_gguf_reads_it(tmp_path):
    gguf = pytest.importorskip("gguf")
    metadata = {"a": 0.1, "b": True, "c": ["x", "", "é"], "d": [0.5, 2.0], "e": "text", "f": 7}
    tensors = {dtype: np.arange(6, dtype=dtype).reshape(2, 1, 3) for dtype in "bhiqefd"}
    path = save_gguf(tmp_path / "m.gguf", tensors, metadata=metadata)
    checkpoint, fields = Checkpoint(path), gguf.GGUFReader(path).fields
    assert checkpoint.config == {name: field.contents() for name, field in fields.items()}
    for name, array in tensors.items():
        assert_array_equal(checkpoint.tensor(name), array, strict=True)


def test_a_damaged_gguf_tensor_is_named(tmp_path, rng):
    (data, kind), _ = random_gguf(rng, "Q4_K", (8, 256))
    data[5, 2:4] = 255
    path = save_gguf(tmp_path / "m.gguf", {"up.weight": (data, kind)})
    with pytest.raises(dnn.InvalidArguments, match=r"layer 'up': super_mins\[5, 0\] is nan"):
        Checkpoint(path).layer("up")
    sound = path.read_bytes()
    at = sound.index(b"up.weight") + len("up.weight") + 4
    for index, (damaged, message) in enumerate(
        [
            (sound[:-1], "it ends at byte"),
            (sound[:at] + b"\x20" + sound[at + 1 :], "rows of 288 are not whole Q4_K blocks"),
            (sound[: at + 16] + b"\xfe" + sound[at + 17 :], "254 is not a valid"),
            (sound[: at + 20] + b"\x01" + sound[at + 21 :], "not a multiple of 32"),
        ]
    ):
        (path := tmp_path / f"{index}.gguf").write_bytes(damaged)
        with pytest.raises(dnn.InvalidArguments, match=rf"tensor 'up\.weight' of .*{message}"):
            Checkpoint(path)


def block_fp8(rng, outputs, inputs, block=(16, 32)):
    weight = rng.normal(0, 50, (outputs, inputs)).astype(ml_dtypes.float8_e4m3fn)
    scales = rng.random((-(-outputs // block[0]), -(-inputs // block[1])), "f4")
    floats = weight.astype("f4") * np.kron(scales, np.ones(block, "f4"))[:outputs, :inputs]
    return {"weight": weight, "weight_scale_inv": scales}, floats


def test_block_fp8_with_partial_blocks(tmp_path, stream, rng):
    made = {"a": block_fp8(rng, 32, 72), "b": block_fp8(rng, 21, 72), "c": block_fp8(rng, 21, 72)}
    tensors = {name: parts for name, (parts, _) in made.items()}
    checkpoint = Checkpoint(save_folder(tmp_path, tensors, FP8 | {"weight_block_size": [16, 32]}))
    a, b, c = map(checkpoint.layer, made)
    check_exactly_on_device(stream, b, made["b"][1])
    assert b.attr().scales["weights"].groups == (16, 32)
    assert b.attr().accumulation == "relaxed"
    assert b.attr(accumulation="strict").accumulation == "strict"
    assert (stack([a, b]).group_rows, stack([b, a]).group_rows) == (16, 1)
    for first, second in ("ab", "ba"):
        stacked = stack([checkpoint.layer(first), checkpoint.layer(second)])
        assert_array_equal(stacked.dequantize(), np.vstack([made[first][1], made[second][1]]))
    assert_array_equal(stack([b, c], interleave=True).dequantize()[1::2], made["c"][1])


def test_fp8_with_one_scale_or_with_powers_of_two(tmp_path, rng):
    weight = block_fp8(rng, 4, 8)[0]["weight"]
    layers = {"up": {"weight": weight, "weight_scale": np.array(0.5, "f4")}}
    assert_array_equal(
        Checkpoint(save_folder(tmp_path, layers, FP8)).layer("up").dequantize(),
        weight.astype("f4") / 2,
    )
    layers = {"up": {"weight": weight, "weight_scale_inv": np.array([[129]], "u1")}}
    save_folder(tmp_path, layers, FP8 | {"weight_block_size": [128, 128], "scale_fmt": "ue8m0"})
    assert_array_equal(Checkpoint(tmp_path).layer("up").dequantize(), weight.astype("f4") * 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale_inv": None}, "there is no tensor 'up.weight_scale_inv'"),
        ({"weight_scale_inv": np.ones((1, 3), "f4")}, r"weight_scale_inv has shape \[1, 3\]"),
        ({"weight_scale_inv": np.full((2, 3), np.inf, "f4")}, r"weight_scale_inv\[0, 0\] is inf"),
        ({"weight": np.full((21, 72), np.nan, ml_dtypes.float8_e4m3fn)}, r"weight\[0, 0\] is nan"),
        ({"lora_A": np.ones(1)}, "tensor 'up.lora_A' is not supported"),
    ],
)
def test_a_damaged_fp8_layer_is_named(tmp_path, rng, changes, message):
    tensors = {n: a for n, a in (block_fp8(rng, 21, 72)[0] | changes).items() if a is not None}
    save_folder(tmp_path, {"up": tensors}, FP8 | {"weight_block_size": [16, 32]})
    with pytest.raises(dnn.Error, match=f"layer 'up': {message}"):
        Checkpoint(tmp_path).layer("up")


INT8, E4M3 = {"type": "int", "num_bits": 8}, {"type": "float", "num_bits": 8}


@pytest.mark.parametrize(
    ("format", "settings", "shape"),
    [
        ("float-quantized", E4M3 | {"strategy": "tensor"}, (1,)),
        ("float-quantized", E4M3 | {"strategy": "channel"}, (24, 1)),
        ("float-quantized", E4M3 | {"strategy": "block", "block_structure": [16, 64]}, (2, 2)),
        ("int-quantized", INT8 | {"strategy": "channel"}, (24, 1)),
        ("int-quantized", INT8 | {"group_size": 32, "symmetric": False}, (24, 3)),
        ("nvfp4-pack-quantized", "NVFP4A16", (24, 6)),
        ("mxfp4-pack-quantized", "MXFP4A16", (24, 3)),
    ],
)
def test_compressed_tensors_formats(tmp_path, stream, format, settings, shape):
    pytest.importorskip("compressed_tensors")
    import torch
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor
    from safetensors.torch import save_file

    if isinstance(settings, str):
        scheme = quantization.preset_name_to_scheme(settings, ["Linear"])
    else:
        scheme = quantization.QuantizationScheme(targets=["Linear"], weights=settings)
    torch.manual_seed(0)
    state = {"weight": torch.randn(24, 96), "weight_scale": torch.rand(shape) / 16 + 1 / 32}
    if not scheme.weights.symmetric:
        state["weight_zero_point"] = torch.randint(-20, 20, shape, dtype=torch.int8)
    if format.startswith("nvfp4"):
        state["weight_scale"] = (state["weight_scale"] * 2000).to(torch.float8_e4m3fn).float()
        state["weight_global_scale"] = torch.tensor([300.0])
    if format.startswith("mxfp4"):
        state["weight_scale"] = 2.0 ** torch.randint(-2, 1, shape)
    compressor = BaseCompressor.get_value_from_registry(format)
    stored = compressor.compress(state, scheme)
    save_file(
        {f"up.{part}": t.contiguous() for part, t in stored.items()}, tmp_path / "m.safetensors"
    )
    config = quantization.QuantizationConfig(config_groups={"g": scheme}, format=format)
    layer = Checkpoint(tmp_path, json.loads(config.model_dump_json())).layer("up")

    expected = compressor.decompress(stored, scheme)["weight"]
    # It gives fp4 weights in bfloat16.
    tolerance = torch.finfo(expected.dtype).eps * format.startswith("nvfp4")
    assert_allclose(layer.dequantize(), expected.float(), tolerance)
    if format.startswith("nvfp4"):
        codes = layer.values.astype("f8") * stored["weight_scale"].double().numpy().repeat(16, 1)
        assert_allclose(layer.dequantize(), codes / 300, 2.0**-22)
    assert_allclose(run(stream, layer, np.eye(96)), layer.dequantize().T, 2.0**-22)
    assert (layer.attr().accumulation == "relaxed") == (format == "float-quantized")


def test_gpt_oss_experts(tmp_path, rng):
    torch = pytest.importorskip("torch")
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    tensors = {
        "up_blocks": rng.integers(0, 256, (3, 6, 2, 16), np.uint8),
        "up_scales": rng.integers(100, 140, (3, 6, 2), np.uint8),
        "up_bias": rng.random((3, 6)).astype(ml_dtypes.bfloat16),
    }
    checkpoint = Checkpoint(save_folder(tmp_path, {"experts": tensors}, {"quant_method": "mxfp4"}))
    assert (checkpoint.layers, checkpoint.expert_layers) == ((), ("experts.up",))
    blocks, scales = (torch.tensor(tensors[f"up_{part}"]) for part in ("blocks", "scales"))
    expected = mxfp4.convert_moe_packed_tensors(blocks, scales).float()
    experts = checkpoint.experts("experts.up")
    assert_array_equal([expert.dequantize().T for expert in experts], expected)
    assert_array_equal([expert.bias for expert in experts], tensors["up_bias"])

    tensors["up_scales"][2, 1, 0] = 255
    save_folder(tmp_path, {"experts": tensors}, {"quant_method": "mxfp4"})
    with pytest.raises(dnn.InvalidArguments, match=r"experts\.up_scales\[2, 1, 0\] is nan"):
        Checkpoint(tmp_path).experts("experts.up")


@pytest.mark.parametrize("name", ["plain", "nested", "ragged"])
def test_nf4_as_bitsandbytes_wrote_it(stream, name):
    checkpoint = Checkpoint(NF4_FILE, NF4)
    assert set(checkpoint.layers) == {"plain", "nested", "ragged"}
    layer = checkpoint.layer(name)
    assert_array_equal(layer.dequantize()[-6:], checkpoint.tensor(f"expected_{name}"))
    check_exactly_on_device(stream, layer, layer.dequantize())


@pytest.mark.parametrize("is_dropped", [False, True])
@pytest.mark.parametrize(
    "part", ["", ".absmax", ".quant_map", ".nested_absmax", ".quant_state.bitsandbytes__nf4"]
)
def test_a_damaged_nf4_layer_is_named(tmp_path, part, is_dropped):
    tensors = load_file(NF4_FILE)
    sound = tensors.pop(name := f"nested.weight{part}")
    save_file(tensors | ({} if is_dropped else {name: sound[:-1]}), tmp_path / "m.safetensors")
    with pytest.raises(dnn.InvalidArguments, match=f"layer 'nested': .*weight{part}"):
        Checkpoint(tmp_path, NF4).layer("nested")


def test_unlike_layers_are_neither_stacked_nor_uploaded(stream, rng):
    layer = from_gguf(*random_gguf(rng, "IQ4_NL", (4, 256))[0])
    other = attrs.evolve(layer, codebook=range(16))
    with pytest.raises(dnn.InvalidArguments, match="differ in codebook"):
        stack([layer, other])
    with pytest.raises(dnn.InvalidArguments, match="differ in codebook"):
        layer.upload(stream, describe(stream.engine, other))
    layer = from_gguf(*random_gguf(rng, "Q5_1", (4, 256))[0])
    with pytest.raises(dnn.InvalidArguments, match="differ in their mins"):
        stack([layer, attrs.evolve(layer, mins=None)])
    with pytest.raises(dnn.InvalidArguments, match="weights_mins is None in the descriptor"):
        layer.upload(stream, describe(stream.engine, attrs.evolve(layer, mins=None)))


def test_weights_that_were_pickled_with_fewer_fields_load(rng):
    layer = quantize(rng.random((4, 64)))
    fields = ("values", "scales", "zero_points", "group_size", "bias", "input_order")
    old = QuantizedWeights.__new__(QuantizedWeights)
    old.__setstate__({name: getattr(layer, name) for name in fields})
    for same in (old, pickle.loads(pickle.dumps(layer))):
        assert same.attr() == layer.attr()
        assert_array_equal(same.dequantize(), layer.dequantize())
