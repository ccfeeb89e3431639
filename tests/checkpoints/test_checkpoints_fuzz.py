"""Whatever is wrong with a checkpoint, reading it succeeds or raises dnn.Error."""

import contextlib
import copy
import functools
import operator

import ml_dtypes
import numpy as np
import pytest
from checkpoint_harness import (
    pack,
    random_awq,
    random_gptq,
    random_nbits,
    save_folder,
    save_gguf,
    save_onnx,
)
from hypothesis import given
from hypothesis import strategies as st
from runtime_harness import DATA
from safetensors.numpy import load_file

import dnnpy as dnn
from dnnpy import checkpoints

pytestmark = pytest.mark.filterwarnings("ignore:qzeros hold zero points of 0")

_rng = np.random.default_rng(0)
_order = _rng.permutation(np.arange(64, dtype=np.int32) // 32)
_nbits, _attributes = random_nbits(_rng)
_packed = {
    "weight_packed": pack(_rng.integers(0, 16, (8, 64))),
    "weight_scale": np.ones((8, 2), np.float16),
    "weight_shape": np.array([8, 64]),
    "weight_zero_point": np.ones((1, 2), np.int32),
    "weight_g_idx": _order,
}
_scheme = {"num_bits": 4, "group_size": 32, "symmetric": False, "type": "int", "strategy": "group"}
FOLDERS = {
    "gptq": (
        random_gptq(_rng, _order)[0],
        {"bits": 4, "group_size": 32, "sym": False, "checkpoint_format": "gptq"},
    ),
    "awq": (random_awq(_rng), {"bits": 4, "group_size": 32, "version": "gemm"}),
    "compressed-tensors": (
        _packed,
        {
            "format": "pack-quantized",
            "config_groups": {"g": {"targets": ["re:u"], "weights": _scheme}},
        },
    ),
    "fp8": (
        {"weight": np.ones((3, 8), ml_dtypes.float8_e4m3fn), "weight_scale_inv": np.ones((2, 2))},
        {"weight_block_size": [2, 4]},
    ),
    "bitsandbytes": (
        {
            name.removeprefix("ragged."): array
            for name, array in load_file(DATA / "nf4-bitsandbytes-0.51.safetensors").items()
            if name.startswith("ragged.")
        },
        {"bnb_4bit_quant_type": "nf4"},
    ),
    "mxfp4": (
        {"a_blocks": np.ones((2, 3, 1, 16), np.uint8), "a_scales": np.ones((2, 3, 1), np.uint8)},
        {},
    ),
}
CALLS = {
    "from_gptq": FOLDERS["gptq"][0] | FOLDERS["gptq"][1],
    "from_awq": FOLDERS["awq"][0] | {"group_size": 32},
    "from_compressed_tensors": _packed | {"group_size": 32, "bits": 4},
    "from_gguf": {"data": np.ones((2, 340), np.uint8), "tensor_type": "Q4_1"},
    "from_matmul_nbits": _nbits | _attributes | {"g_idx": np.arange(40) % 3},
    "quantize": {"weights": np.ones((2, 40)), "dtype": "u4", "group_size": 32},
}

settings = st.recursive(
    st.sampled_from(
        [None, True, -1, 0, 1, 2, 3, 8, 16, 2**70, 0.5, "", "re:(", "MXFP4", "awq", "s8"]
    ),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("targets"), inner),
    max_leaves=3,
)
_dtypes = [bool, np.int8, np.uint8, np.int32, np.int64, np.float16, np.float64, ml_dtypes.bfloat16]


@st.composite
def damaged(draw, array):
    """Random bytes, in the array's shape and type or ones near them."""
    near = st.sampled_from([0, 1, 2, *array.shape, array.size])
    shape = draw(st.just(array.shape) | st.lists(near, max_size=2))
    dtype = np.dtype(draw(st.just(array.dtype) | st.sampled_from(_dtypes)))
    rng, top = np.random.default_rng(draw(st.integers(0, 99))), draw(st.sampled_from([2, 256]))
    size = int(np.prod(shape))
    if top == 2 or dtype.kind == "b":
        return rng.integers(0, 2, size).astype(dtype).reshape(shape)
    return rng.integers(0, top, size * dtype.itemsize, np.uint8).view(dtype).reshape(shape)


def read_all(path):
    checkpoint = checkpoints.Checkpoint(path)
    return (
        checkpoint.config,
        [*map(checkpoint.layer, checkpoint.layers)],
        [*map(checkpoint.experts, checkpoint.expert_layers)],
        [*map(checkpoint.tensor, checkpoint.names)],
    )


def places(tree, path=()):
    """The path to every value in nested dicts and lists."""
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield (*path, key)
        if isinstance(tree[key], dict | list):
            yield from places(tree[key], (*path, key))


@pytest.mark.parametrize("function", CALLS)
@given(data=st.data())
def test_damaged_arguments(function, data):
    arguments = dict(CALLS[function])
    getattr(checkpoints, function)(**arguments)
    for name in data.draw(st.sets(st.sampled_from(sorted(arguments)), min_size=1, max_size=2)):
        old = arguments[name]
        arguments[name] = data.draw(
            damaged(old) | settings if isinstance(old, np.ndarray) else settings
        )
    with contextlib.suppress(dnn.Error), np.errstate(all="ignore"):
        layer = getattr(checkpoints, function)(**arguments)
        assert layer.dequantize().shape == layer.shape


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@pytest.mark.parametrize("method", FOLDERS)
@given(data=st.data())
def test_damaged_folders(folder, method, data):
    tensors, config = copy.deepcopy(FOLDERS[method])
    tree = {"tensors": tensors, "config": config | {"quant_method": method}}
    *parents, key = data.draw(st.sampled_from(list(places(tree))[1:]))
    parent = functools.reduce(operator.getitem, parents, tree)
    if data.draw(st.booleans()):
        del parent[key]
    else:
        parent[key] = data.draw(damaged(parent[key]) if parent is tensors else settings)
    save_folder(folder, {"up": tensors}, tree.get("config"))
    with contextlib.suppress(dnn.Error):
        read_all(folder)


@pytest.fixture(scope="module", params=["model.safetensors", "config.json", "m.gguf", "m.onnx"])
def sample(request, tmp_path_factory):
    """The path to open, the file to damage, and its sound bytes."""
    folder = tmp_path_factory.mktemp("sample")
    file = folder / request.param
    if file.suffix == ".gguf":
        path = save_gguf(
            file, {"up.weight": (np.ones((2, 20), np.uint8), "Q4_1"), "up.bias": np.ones(2)}
        )
    elif file.suffix == ".onnx":
        path = save_onnx(file, _nbits, _attributes)
    else:
        tensors, config = FOLDERS["compressed-tensors"]
        path = save_folder(folder, {"up": tensors}, config | {"quant_method": "compressed-tensors"})
    assert len(read_all(path)[1]) == 1
    return path, file, file.read_bytes()


@given(data=st.data())
def test_damaged_bytes(sample, data):
    path, file, sound = sample
    content, position = bytearray(sound), st.sampled_from(range(len(sound)))
    for at, byte in data.draw(
        st.lists(st.tuples(position, st.integers(0, 255)), min_size=1, max_size=2)
    ):
        content[at] = byte
    file.write_bytes(content[: data.draw(st.none() | st.none() | position)])
    with contextlib.suppress(dnn.Error):
        read_all(path)
