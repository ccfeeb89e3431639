"""Runs imported weights on the device, and judges them by float64 numpy."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import dnnpy as dnn

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32}


def describe(engine, layer, rows=3, dtype="f32"):
    outputs, columns = layer.desc.dims
    src, dst = dnn.MemoryDesc((rows, columns), dtype), dnn.MemoryDesc((rows, outputs), dtype)
    return dnn.FullyConnectedDesc(engine, src, layer.desc, dst, layer.bias_desc, layer.attr())


def run(stream, layer, x):
    engine = stream.engine
    pd = describe(engine, layer, len(x))
    if layer.input_order is not None:
        x = x[:, layer.input_order]
    src = dnn.Memory.from_numpy(engine, x, pd.args["src"])
    dst = dnn.Memory.from_numpy(engine, np.full(pd.args["dst"].dims, np.nan), pd.args["dst"])
    pd.create().execute(stream, src=src, dst=dst, **layer.upload(stream, pd, src_is_reordered=True))
    return dst.numpy()


def check_exactly_on_device(stream, layer, weights):
    """Each input alone must give the very weights, on the host and on the chosen kernel."""
    np.testing.assert_array_equal(layer.dequantize(), weights)
    np.testing.assert_array_equal(run(stream, layer, np.eye(weights.shape[1])), weights.T)


def check_on_device(stream, layer, weights, bias=0):
    """`weights` are the expected floats, [OC, IC]."""
    x = np.random.default_rng(1).standard_normal((3, weights.shape[1])).astype(np.float32)
    weights = weights.astype(np.float64)
    # Kernels sum x * code and x * zero point apart, so a weight of 0 has rounding error too.
    order = slice(None) if layer.input_order is None else layer.input_order
    zeros = 8 if layer.zero_points is None else abs(layer.zero_points.astype(np.float64))
    offsets = abs(layer.scales.astype(np.float64)) * zeros
    offsets = offsets.repeat(layer.group_size, axis=1)[:, : layer.desc.dims[1]]
    bound = (abs(x[:, order]) @ (abs(weights[:, order]) + offsets).T + abs(bias)) * 2.0**-21
    assert (abs(run(stream, layer, x) - (x @ weights.T + bias)) <= bound).all()


def pack(fields, bits=4, word=np.int32):
    """Packs the last axis into words by arithmetic, lowest field first, padding with zeros."""
    per_word = np.dtype(word).itemsize * 8 // bits
    fields = np.asarray(fields, np.int64)
    fields = np.pad(fields, [(0, 0)] * (fields.ndim - 1) + [(0, -fields.shape[-1] % per_word)])
    grouped = fields.reshape(*fields.shape[:-1], -1, per_word)
    return (grouped * 2 ** (bits * np.arange(per_word))).sum(axis=-1).astype(word)


def random_gptq(rng, g_idx, outputs=16, bits=4, version="gptq", sym=False, groups=None):
    """The tensors of a GPTQ layer, and its weights [OC, IC]."""
    g_idx = np.asarray(g_idx, np.int32)
    shape = (groups or g_idx.max() + 1, outputs)
    codes = rng.integers(0, 2**bits, (len(g_idx), outputs))
    lowest = int(version == "gptq")
    zeros = np.full(shape, 2 ** (bits - 1)) if sym else rng.integers(lowest, 2**bits, shape)
    scales = rng.uniform(0.01, 0.1, shape).astype(np.float16)
    tensors = {
        "qweight": np.ascontiguousarray(pack(codes.T, bits).T),
        "qzeros": pack(zeros - lowest, bits),
        "scales": scales,
        "g_idx": g_idx,
    }
    return tensors, (scales[g_idx].astype(np.float64) * (codes - zeros[g_idx])).T


def random_awq(rng, features=64, outputs=24):
    words = (
        rng.integers(-(2**31), 2**31, (n, outputs // 8), np.int32)
        for n in (features, features // 32)
    )
    scales = rng.uniform(0.01, 0.1, (features // 32, outputs)).astype(np.float16)
    return dict(zip(("qweight", "qzeros", "scales"), (*words, scales), strict=True))


def packed_config(format="pack-quantized", targets=("Linear",), **scheme):
    group = {"targets": targets, "weights": {"num_bits": 4, "group_size": 32, **scheme}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"g": group}}


def packed_layer(bits):
    return {
        "weight_packed": pack(np.full((8, 64), 2 ** (bits - 1) + 3), bits),
        "weight_scale": np.ones((8, 2), ml_dtypes.bfloat16),
        "weight_shape": np.array([8, 64]),
    }


def save_folder(folder, layers, config):
    """Writes a model's folder, from {layer: {part: array}} and a quantization_config."""
    tensors = {f"{name}.{part}": a for name, parts in layers.items() for part, a in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


GGUF_HALVES = {
    "Q5_0": [0], "Q5_1": [0, 2], "Q2_K": [80, 82], "Q3_K": [108], "Q4_K": [0, 2], "Q5_K": [0, 2],
    "Q6_K": [208], "IQ4_NL": [0], "IQ4_XS": [0],
}  # fmt: skip
"""The bytes of a block at which an f16 begins."""


def random_gguf(rng, kind, shape, size=1.0):
    """Random blocks whose floats are finite, for `save_gguf`, and what gguf decodes from them."""
    gguf = pytest.importorskip("gguf")
    length, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // length, nbytes), np.uint8)
    for start in GGUF_HALVES[kind]:
        halves = rng.normal(0, size, (*blocks.shape[:-1], 1)).astype(np.float16)
        blocks[..., start : start + 2] = halves.view(np.uint8)
    data = blocks.reshape(*shape[:-1], -1)
    return (data, kind), gguf.dequantize(data, gguf.GGMLQuantizationType[kind])


def save_gguf(path, tensors, architecture="llama", heads=(), metadata=(), **settings):
    """`tensors` maps names to floats, or to (bytes, type name). `heads` counts q's, then k's."""
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(path, architecture, **settings)
    for add, count in zip((writer.add_head_count, writer.add_head_count_kv), heads, strict=False):
        add(count)
    writer.add_array("numbers", [1, 2, 3])
    for key, value in dict(metadata).items():
        kind = gguf.GGUFValueType.get_type(value)
        is_count = kind == gguf.GGUFValueType.INT32
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else kind)
    for name, value in tensors.items():
        data, kind = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_nbits(rng, bits=4, zeros="packed", K=40, N=5, block_size=16):
    """The constant inputs of a MatMulNBits node, and its attributes."""
    blocks = -(-K // block_size)
    tensors = {
        "B": rng.integers(0, 256, (N, blocks, block_size * bits // 8), np.uint8),
        "scales": rng.uniform(-0.1, 0.1, (N, blocks)).astype(np.float16).astype(np.float32),
    }
    if zeros == "packed":
        tensors["zero_points"] = pack(rng.integers(0, 2**bits, (N, blocks)), bits, np.uint8)
    elif zeros == "float":
        tensors["zero_points"] = (rng.integers(0, 60, (N, blocks)) / 4).astype(np.float32)
    return tensors, {"K": K, "N": N, "block_size": block_size, "bits": bits}


def save_onnx(path, tensors, attributes, nodes=(), **settings):
    """`nodes` run first, and may make the MatMulNBits node's inputs."""
    onnx = pytest.importorskip("onnx")
    make = onnx.helper
    slots = ("B", "scales", "zero_points", "g_idx", "bias")
    given = {*tensors, *(name for node in nodes for name in node.output)}
    inputs = ["x", *(name if name in given else "" for name in slots)]
    node = make.make_node("MatMulNBits", inputs, ["y"], "up", domain="com.microsoft", **attributes)
    x, y = ([make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy")
    constants = [onnx.numpy_helper.from_array(array, name) for name, array in tensors.items()]
    opsets = [make.make_opsetid("", 21), make.make_opsetid("com.microsoft", 1)]
    graph = make.make_graph([*nodes, node], "graph", x, y, constants)
    onnx.save(make.make_model(graph, opset_imports=opsets, ir_version=10), path, **settings)
    return path


def with_onnxruntime(path, x):
    runtime = pytest.importorskip("onnxruntime")
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {"x": x.astype(np.float32)})[0]
