"""Checkpoints on disk: the ways they are laid out, and the ways they are wrong."""

import json
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from checkpoint_harness import (
    AWQ,
    GPTQ,
    pack,
    packed_config,
    packed_layer,
    random_awq,
    random_gptq,
    random_nbits,
    save_folder,
    save_gguf,
    save_onnx,
)
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import dnnpy as dnn
from dnnpy.checkpoints import Checkpoint, from_awq


def test_importing_dnnpy_loads_no_adapter_and_checkpoints_load_no_torch(tmp_path):
    save_file({"w": np.ones(2, ml_dtypes.bfloat16)}, tmp_path / "m.safetensors")
    script = (
        "import sys, dnnpy; print('dnnpy.checkpoints' in sys.modules); import dnnpy.checkpoints;"
        "print(dnnpy.checkpoints.Checkpoint(sys.argv[1]).tensor('w').dtype, 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert output.split() == ["False", "bfloat16", "False"]


def test_a_layer_may_span_shards(tmp_path, rng):
    tensors, weights = random_gptq(rng, np.arange(64) // 32)
    tensors["bias"] = rng.random(16).astype(ml_dtypes.bfloat16)
    shards = {f"up.{part}": f"model-{index % 2}.safetensors" for index, part in enumerate(tensors)}
    for file in set(shards.values()):
        save_file({n: tensors[n[3:]] for n in shards if shards[n] == file}, tmp_path / file)
    (tmp_path / "._model-0.safetensors").write_bytes(b"what macOS leaves on a shared drive")
    layer = Checkpoint(tmp_path, GPTQ).layer("up")
    assert_array_equal(layer.dequantize(), weights)
    assert_array_equal(layer.bias, tensors["bias"])

    shutil.copy(tmp_path / "model-0.safetensors", tmp_path / "old.safetensors")
    with pytest.raises(dnn.InvalidArguments, match=r"is in both .*model-0.* and .*old"):
        Checkpoint(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    checkpoint = Checkpoint(str(tmp_path))
    assert (set(checkpoint.names), checkpoint.layers) == (set(shards), ("up",))
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(dnn.InvalidArguments, match=r"cannot read .*model-1"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_are_found_where_each_quantizer_keeps_them(tmp_path, rng, encoding):
    gptq, gptq_weights = random_gptq(rng, np.arange(64) // 32, version="gptq_v2")
    awq = random_awq(rng)
    for file, settings, tensors, weights in [
        (
            "quantize_config.json",
            {"bits": 4, "group_size": 32, "checkpoint_format": "GPTQ_V2"},
            gptq,
            gptq_weights,
        ),
        (
            "quant_config.json",
            {"w_bit": 4, "q_group_size": 32, "version": "GEMM"},
            awq,
            from_awq(**awq, group_size=32).dequantize(),
        ),
    ]:
        folder = tmp_path / file.removesuffix(".json")
        folder.mkdir()
        save_folder(folder, {"up": tensors}, None)
        (folder / file).write_text(json.dumps(settings, indent=1), encoding, newline="\r\n")
        path = (folder / "model.safetensors").rename(folder / "MODEL.SAFETENSORS")
        for given in (folder, path):
            assert_array_equal(Checkpoint(given).layer("up").dequantize(), weights)


def test_a_mislabelled_checkpoint_is_refused_until_corrected(tmp_path, rng):
    tensors, weights = random_gptq(rng, np.arange(64) // 32, version="gptq_v2", sym=True)
    save_folder(tmp_path, {"up": tensors}, {**GPTQ, "sym": True})
    with pytest.raises(dnn.InvalidArguments, match=r"layer 'up': .*mislabelled"):
        Checkpoint(tmp_path).layer("up")
    corrected = Checkpoint(tmp_path, {"checkpoint_format": "gptq_v2"})
    assert_array_equal(corrected.layer("up").dequantize(), weights)


def test_each_layer_takes_the_config_group_that_targets_it(tmp_path):
    config = packed_config()
    for bits, target in [(8, "re:.*down"), (2, "b.down")]:
        config["config_groups"][target] = packed_config(targets=[target], num_bits=bits)[
            "config_groups"
        ]["g"]
    layers = {"a.up": packed_layer(4), "a.down": packed_layer(8), "b.down": packed_layer(2)}
    layers["b.down"]["weight_packed"] = pack(np.full((8, 64), 3), 2)
    checkpoint = Checkpoint(save_folder(tmp_path, layers, config))
    for name, value in zip(layers, (3, 3, 1), strict=True):
        assert_array_equal(checkpoint.layer(name).dequantize(), np.full((8, 64), value))


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        (GPTQ, {"qzeros": None}, "there is no tensor 'up.qzeros'"),
        ({**GPTQ, "desc_act": True}, {"g_idx": None}, "there is no tensor 'up.g_idx'"),
        (
            GPTQ,
            {"scales": np.ones((2, 15), np.float16)},
            r"scales has shape \[2, 15\], but needs \[groups, 16\]",
        ),
        (GPTQ, {"scales": np.full((2, 16), np.inf, np.float16)}, r"scales\[0, 0\] is inf"),
        (GPTQ, {"qweight": np.ones((8, 16), np.float32)}, "qweight has dtype float32"),
        ({**GPTQ, "bits": 8}, {}, "g_idx has 64 entries, but qweight has 8 rows of 4"),
        ({**GPTQ, "bits": 3}, {}, "bits=3 is not supported"),
        (
            {**GPTQ, "checkpoint_format": "marlin"},
            {},
            "checkpoint_format='marlin' is not supported",
        ),
        ({**AWQ, "version": "gemv"}, {}, "version='gemv' is not supported"),
        (AWQ, {}, r"scales has shape \[2, 16\], but needs \[1, 128\]"),
        ({"quant_method": "gptq", "bits": 4}, {}, "group_size is not set"),
        (None, {}, "quant_method is not set"),
        (
            {"quant_method": "hqq"},
            {"qweight": None, "weight": np.ones(1)},
            "quant_method='hqq' is not supported",
        ),
        (packed_config("marlin-24"), {}, "format='marlin-24' is not supported"),
        (packed_config(strategy="block"), packed_layer(4), "strategy='block' is not supported"),
        (packed_config(symmetric=False), packed_layer(4), "no tensor 'up.weight_zero_point'"),
        (packed_config(actorder="group"), packed_layer(4), "no tensor 'up.weight_g_idx'"),
        (packed_config(targets=["down"]), packed_layer(4), "none of the targets"),
        ({**packed_config(), "transform_config": {"u": {}}}, packed_layer(4), "rotated weights"),
    ],
)
def test_a_faulty_layer_is_named(tmp_path, rng, config, changes, message):
    tensors = random_gptq(rng, np.arange(64) // 32)[0] | changes
    save_folder(tmp_path, {"up": {n: a for n, a in tensors.items() if a is not None}}, config)
    with pytest.raises(dnn.Error, match=f"layer 'up': .*{message}"):
        Checkpoint(tmp_path).layer("up")


def test_wrong_names_get_a_pointer(tmp_path, rng):
    layers = {"up": random_awq(rng), "head": {"weight": np.ones((2, 2))}}
    checkpoint = Checkpoint(save_folder(tmp_path, layers, AWQ))
    with pytest.raises(dnn.InvalidArguments, match=r"no quantized layer 'up.qweight'; .* 'up'"):
        checkpoint.layer("up.qweight")
    with pytest.raises(dnn.InvalidArguments, match=r"not quantized: read tensor\('head.weight'\)"):
        checkpoint.layer("head")
    with pytest.raises(dnn.InvalidArguments, match=r"no tensor 'head'; .* are 'head.weight'"):
        checkpoint.tensor("head")


def test_wrong_paths_are_named(tmp_path):
    (tmp_path / "model.bin").touch()
    for path, message in [
        (tmp_path / "absent", "there is no file or folder .*absent"),
        (tmp_path, "has no .safetensors file"),
        (tmp_path / "model.bin", "model.bin must be a folder, or a .safetensors"),
        (None, "path=None"),
    ]:
        with pytest.raises(dnn.InvalidArguments, match=message):
            Checkpoint(path)


def test_an_absent_library_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    (tmp_path / "m.gguf").touch()
    with pytest.raises(dnn.Unimplemented, match="pip install gguf"):
        Checkpoint(tmp_path / "m.gguf")


def test_other_gguf_types_are_read_as_floats(tmp_path, rng):
    gguf = pytest.importorskip("gguf")
    floats, types = rng.standard_normal((4, 256)).astype(np.float32), gguf.GGMLQuantizationType
    tensors = {
        f"{kind}.weight": (gguf.quantize(floats, types[kind]), kind)
        for kind in ("BF16", "TQ2_0", "Q8_0")
    }
    checkpoint = Checkpoint(save_gguf(tmp_path / "m.gguf", tensors | {"norm": floats}))
    assert (checkpoint.layers, checkpoint.config["general.architecture"]) == (("Q8_0",), "llama")
    assert_array_equal(checkpoint.tensor("norm"), floats)
    for name, (data, kind) in tensors.items():
        assert_array_equal(
            checkpoint.tensor(name).astype(np.float32), gguf.dequantize(data, types[kind])
        )
    with pytest.raises(dnn.Unimplemented, match="layer 'TQ2_0': it is stored as TQ2_0"):
        checkpoint.layer("TQ2_0")
    with pytest.raises(dnn.Unimplemented, match="big-endian"):
        Checkpoint(save_gguf(tmp_path / "big.gguf", {"w": floats}, endianess=gguf.GGUFEndian.BIG))


def test_a_gguf_count_that_passes_the_end_is_an_error(tmp_path):
    path = save_gguf(tmp_path / "m.gguf", {"w": np.ones(4, np.float32)})
    data = bytearray(path.read_bytes())
    data[data.index(b"numbers") + len("numbers") + 8 + 2] = 1  # 3 elements become 65539.
    path.write_bytes(data)
    with pytest.raises(dnn.InvalidArguments, match=f"it ends at byte {len(data)}"):
        Checkpoint(path)


def test_prepacked_onnx_weights_are_refused(tmp_path, rng):
    tensors, attributes = random_nbits(rng)
    checkpoint = Checkpoint(
        save_onnx(tmp_path / "m.onnx", tensors, attributes | {"weight_prepacked": 1})
    )
    assert checkpoint.layers == ("up",)
    with pytest.raises(dnn.Unimplemented, match="weight_prepacked=1"):
        checkpoint.layer("up")


@pytest.mark.parametrize("dtype", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"])
def test_8_bit_floats_are_read_as_torch_reads_them(tmp_path, dtype):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_file

    codes = torch.arange(256).to(torch.uint8).view(getattr(torch, f"float8_{dtype}"))
    tensors = {"a": torch.ones(3), "all": codes.reshape(8, 32), "one": codes[9].clone()}
    save_file(tensors | {"none": codes[:0].clone()}, tmp_path / "m.safetensors")
    checkpoint = Checkpoint(tmp_path)
    assert checkpoint.tensor("none").dtype == getattr(ml_dtypes, f"float8_{dtype}")
    for name, tensor in tensors.items():
        assert_array_equal(
            checkpoint.tensor(name).astype("f4"), tensor.float().numpy(), strict=True
        )


def test_4_bit_floats_are_read_one_to_an_element(tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_file

    pairs = torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    save_file({"w": pairs}, tmp_path / "m.safetensors")
    assert Checkpoint(tmp_path).tensor("w").astype("f4").tolist() == [[0.5, 1, 6, -6]]
