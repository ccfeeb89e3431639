"""Each importer, against its format's own library where there is one."""

import attrs
import numpy as np
import pytest
from checkpoint_harness import (
    check_on_device,
    describe,
    pack,
    random_awq,
    random_gptq,
    random_nbits,
    run,
    save_folder,
    save_gguf,
    save_onnx,
    with_onnxruntime,
)
from numpy.testing import assert_array_equal

import dnnpy as dnn
from dnnpy import checkpoints
from dnnpy.checkpoints import Checkpoint, from_awq, from_gguf, from_gptq, from_matmul_nbits

GGUF_BLOCK_BYTES = {"Q4_0": 18, "Q4_1": 20, "Q8_0": 34, "MXFP4": 17}


def words(value, shape):
    return np.full(shape, value, np.uint32).view(np.int32)


@pytest.mark.parametrize("sym", [False, True])
@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("features", "group_size"), [(96, 32), (80, 32), (48, -1), (48, 128)])
def test_gptq(rng, features, group_size, bits, version, sym):
    g_idx = np.arange(features) // (features if group_size < 0 else group_size)
    tensors, weights = random_gptq(rng, g_idx, 20, bits, version, sym)
    settings = {"checkpoint_format": version, "group_size": group_size, "bits": bits, "sym": sym}
    for given in (tensors, {**tensors, "g_idx": None}):
        layer = from_gptq(**given, **settings)
        assert_array_equal(layer.dequantize(), weights)
        assert layer.input_order is None
        assert (layer.zero_points is None) == sym


@pytest.mark.parametrize("sym", [False, True])
@pytest.mark.parametrize(
    ("features", "shard", "is_padded"),
    [
        (256, slice(None), False),
        (232, slice(None), False),
        (256, slice(96, 200), True),
        (256, slice(8), True),
    ],
)
def test_act_order_whole_and_sharded(stream, rng, features, shard, is_padded, sym):
    g_idx = rng.permutation(np.arange(features) // 64)[shard]
    tensors, weights = random_gptq(rng, g_idx, sym=sym, groups=4)
    layer = from_gptq(**tensors, checkpoint_format="gptq", group_size=64)
    assert layer.shape == weights.shape
    assert (layer.values.shape != weights.shape) == is_padded
    assert layer.group_size % 32 == 0
    assert_array_equal(layer.dequantize(), weights)
    check_on_device(stream, layer, weights)
    with pytest.raises(dnn.InvalidArguments, match=r"x\[..., input_order\]"):
        layer.upload(stream, describe(stream.engine, layer))


@pytest.mark.parametrize("sym", [False, True])
def test_a_layer_too_large_to_unpack_at_once(rng, sym):
    g_idx = rng.permutation(np.arange(512) // 64)[:400]
    tensors, weights = random_gptq(rng, g_idx, outputs=100, sym=sym)
    layer = from_gptq(**tensors, checkpoint_format="gptq", group_size=64)
    assert_array_equal(layer.dequantize(), weights)


def test_a_shard_of_ordered_groups_needs_no_input_order(rng):
    tensors, weights = random_gptq(rng, np.arange(64, 128) // 32, groups=8)
    layer = from_gptq(**tensors, checkpoint_format="gptq", group_size=32)
    assert layer.input_order is None
    assert_array_equal(layer.dequantize(), weights)


def test_act_order_with_small_groups_on_a_shard(stream):
    scales = np.repeat([[1], [10]], 8, axis=1).astype(np.float16)
    g_idx, x = np.arange(64, dtype=np.int32) % 2, np.repeat([[1.0, 0.0]], 32, axis=1)

    def load(g_idx):
        packed = words(0x99999999, (len(g_idx) // 8, 8)), words(0x88888888, (2, 1))
        return from_gptq(*packed, scales, g_idx, checkpoint_format="gptq_v2", group_size=32)

    assert_array_equal(run(stream, load(g_idx), x), np.full((1, 8), 176))
    assert_array_equal(run(stream, load(g_idx[:32]), x[:, :32]), np.full((1, 8), 176))
    for stray in (2, -1):
        g_idx[5] = stray
        with pytest.raises(dnn.InvalidArguments, match=rf"g_idx\[5\] is {stray}, .* groups 0 to 1"):
            load(g_idx)


@pytest.mark.parametrize(
    ("version", "word", "other"), [("gptq", 0x77777777, "gptq_v2"), ("gptq_v2", 0x88888888, "gptq")]
)
def test_each_gptq_version_has_its_own_zeros(stream, version, word, other):
    tensors = words(0x88888888, (16, 8)), words(word, (1, 1)), np.ones((1, 8), np.float16)
    layer = from_gptq(*tensors, checkpoint_format=version, group_size=128, sym=True)
    assert_array_equal(run(stream, layer, np.ones((1, 128))), np.zeros((1, 8)))
    with pytest.raises(dnn.InvalidArguments, match=f"mislabelled, and its format is '{version}'"):
        from_gptq(*tensors, checkpoint_format=other, group_size=128, sym=True)


def test_a_zero_point_of_0_does_not_underflow(stream):
    scales, x = np.ones((1, 8), np.float16), np.ones((1, 32))
    awq = from_awq(words(0x88888888, (32, 1)), words(0x88888880, (1, 1)), scales, group_size=32)
    with pytest.warns(UserWarning, match="stores ambiguously"):
        packed = words(0x88888888, (4, 8)), words(0x7777777F, (1, 1))
        gptq = from_gptq(*packed, scales, checkpoint_format="gptq", group_size=32)
    for layer in (awq, gptq):
        assert_array_equal(run(stream, layer, x), [[256, 0, 0, 0, 0, 0, 0, 0]])


def test_awq_column_order():
    packed = words(0x75316420, (1, 1)), words(0, (1, 1))
    layer = from_awq(*packed, np.ones((1, 8), np.float16), group_size=None)
    assert_array_equal(layer.dequantize().T, [range(8)])


def test_awq_against_compressed_tensors(stream, rng):
    torch = pytest.importorskip("torch")
    autoawq = pytest.importorskip("compressed_tensors.entrypoints.convert.converters.autoawq")
    judge, tensors = autoawq.AutoAWQConverter, random_awq(rng, 512, 40)
    unpacked = judge.unpack_awq(*(torch.tensor(tensors[n]) for n in ("qweight", "qzeros")), 4)
    codes, zeros = (part.numpy() & 15 for part in judge.reverse_awq_order(*unpacked, 4))
    weights = ((codes - zeros.repeat(32, 0)) * tensors["scales"].astype(float).repeat(32, 0)).T
    layer = from_awq(**tensors, group_size=32)
    assert_array_equal(layer.dequantize(), weights)
    check_on_device(stream, layer, weights)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(
    ("strategy", "features", "shape"),
    [("group", 96, (11, 3)), ("channel", 45, (11, 1)), ("tensor", 45, (1,))],
)
def test_compressed_tensors(tmp_path, rng, strategy, features, shape, bits, symmetric):
    torch = pytest.importorskip("torch")
    library = pytest.importorskip("compressed_tensors")
    judge = library.compressors.PackedQuantizationCompressor
    arguments = {"num_bits": bits, "symmetric": symmetric, "strategy": strategy}
    arguments["group_size"] = 32 if strategy == "group" else None
    scheme = library.quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    half = 2 ** (bits - 1)
    state = {
        "weight": rng.standard_normal((11, features)).astype(np.float32),
        "weight_scale": rng.uniform(1, 2, shape).astype(np.float32) / half,
        "weight_zero_point": rng.integers(-half, half, shape, np.int8) * (not symmetric),
    }
    stored = judge.compress({name: torch.tensor(array) for name, array in state.items()}, scheme)
    config = library.quantization.QuantizationConfig(
        config_groups={"g": scheme}, format="pack-quantized"
    )
    tensors = {name: tensor.numpy() for name, tensor in stored.items()}
    layer = Checkpoint(
        save_folder(tmp_path, {"up": tensors}, config.model_dump(mode="json"))
    ).layer("up")
    assert_array_equal(layer.dequantize(), judge.decompress(stored, scheme)["weight"].numpy())


def test_compressed_tensors_with_act_order(rng):
    g_idx = rng.permutation(np.arange(64) // 32)
    values, scales = rng.integers(-8, 8, (5, 64)), rng.random((5, 2), np.float32)
    layer = checkpoints.from_compressed_tensors(
        pack(values + 8), scales, np.array([5, 64]), None, g_idx, group_size=32
    )
    assert_array_equal(layer.dequantize(), values.astype(np.float32) * scales[:, g_idx])


@pytest.mark.parametrize("kind", GGUF_BLOCK_BYTES)
def test_gguf(tmp_path, stream, rng, kind):
    gguf = pytest.importorskip("gguf")
    floats = rng.standard_normal((10, 96)).astype(np.float32)
    floats[0, :32], floats[1, 32:64], floats[2] = 0, -1.5, 3 + floats[2] / 1e4
    data = gguf.quantize(floats, gguf.GGMLQuantizationType[kind])
    data[3:5, 4 : GGUF_BLOCK_BYTES[kind]] = rng.integers(0, 256, (2, GGUF_BLOCK_BYTES[kind] - 4))
    if kind != "MXFP4":
        data[3, :2] = 0  # d = 0, with codes that are not.
    weights = gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    bias = rng.standard_normal(10).astype(np.float32)
    path = save_gguf(tmp_path / "m.gguf", {"up.weight": (data, kind), "up.bias": bias})
    layer = Checkpoint(path).layer("up")
    # Q4_1 rounds at another place: its offset becomes a float32 zero point.
    slack = abs(weights).reshape(10, 3, 32).max(2).repeat(32, 1) * 2.0**-22 * (kind == "Q4_1")
    assert (abs(layer.dequantize() - weights) <= slack).all()
    assert_array_equal(layer.dequantize()[[0, 3], :32], weights[[0, 3], :32])
    assert_array_equal(layer.dequantize()[1, 32:64], weights[1, 32:64])
    check_on_device(stream, layer, weights, bias)


def test_mxfp4_has_its_whole_range_of_scales():
    data = np.full((2, 17), 0xA2, np.uint8)
    data[:, 0] = 0, 254
    expected = np.outer([2.0**-127, 2.0**127], np.repeat([1, -1], 16))
    assert_array_equal(from_gguf(data, "mxfp4").dequantize(), expected)
    data[1, 0] = 255
    with pytest.raises(dnn.InvalidArguments, match=r"scales\[1, 0\] is nan"):
        from_gguf(data, "MXFP4")


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    ("bits", "zeros"),
    [(2, None), (2, "packed"), (4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed")],
)
def test_matmul_nbits(tmp_path, rng, bits, zeros, flat):
    tensors, attributes = random_nbits(rng, bits, zeros)
    tensors = {n: a.ravel() if flat and n != "B" else a for n, a in tensors.items()}
    path = save_onnx(tmp_path / "m.onnx", tensors, attributes)
    assert_array_equal(
        Checkpoint(path).layer("up").dequantize().T, with_onnxruntime(path, np.eye(40))
    )


@pytest.mark.parametrize("zeros", ["packed", "float"])
def test_matmul_nbits_on_the_device(tmp_path, stream, rng, zeros):
    tensors, attributes = random_nbits(rng, zeros=zeros, K=96, block_size=32)
    if zeros == "float":  # Given a g_idx, onnxruntime 1.32 ignores packed zero points.
        tensors["g_idx"] = rng.permutation(np.arange(96, dtype=np.int32) // 32)
    weights = with_onnxruntime(
        save_onnx(tmp_path / "plain.onnx", tensors, attributes), np.eye(96)
    ).T
    tensors["bias"] = rng.standard_normal(5).astype(np.float32)
    path = save_onnx(
        tmp_path / "m.onnx", tensors, attributes, save_as_external_data=True, size_threshold=0
    )
    check_on_device(stream, Checkpoint(path).layer("up"), weights, tensors["bias"])


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("rows", [1, 16, 300, dnn.RUNTIME])
def test_every_format_lands_on_a_fast_kernel(engine, rng, rows, dtype):
    layers = [from_awq(**random_awq(rng, 512, 256), group_size=32)]
    for bits, sym, inputs in [(4, True, 512), (4, False, 512), (8, False, 512), (4, False, 256)]:
        g_idx = rng.permutation(np.arange(512) // 128)[:inputs]
        tensors, _ = random_gptq(rng, g_idx, 256, bits, sym=sym)
        layers.append(from_gptq(**tensors, checkpoint_format="gptq", group_size=128, bits=bits))
    for kind, size in GGUF_BLOCK_BYTES.items():
        layers.append(from_gguf(np.ones((256, 16 * size), np.uint8), kind))
    for zeros in ("packed", "float"):
        tensors, attributes = random_nbits(rng, 4, zeros, 512, 256, 32)
        layers.append(from_matmul_nbits(**tensors, **attributes))
    per_channel = checkpoints.quantize(rng.random((256, 512)), "s8", None, scale_dtype="bf16")
    layers.append(attrs.evolve(per_channel, bias=np.ones(256, np.float32)))
    for layer in layers:
        pd = describe(engine, layer, rows, dtype)
        assert not pd.impl.endswith(":ref"), pd.explain()
