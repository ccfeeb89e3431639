"""What llama.cpp's tools do to a model: splitting it, and permuting its q and k rows."""

import numpy as np
import pytest
from checkpoint_harness import save_gguf
from numpy.testing import assert_array_equal

import dnnpy as dnn
from dnnpy.checkpoints import Checkpoint

gguf = pytest.importorskip("gguf")


def stored_as(kind, floats):
    """The tensor for `save_gguf`, and the floats that it holds."""
    data = gguf.quantize(floats, gguf.GGMLQuantizationType[kind])
    return (data, kind), gguf.dequantize(data, gguf.GGMLQuantizationType[kind])


def interleaved(rows, heads):
    """In each head of D rows, row 2r + b of the file is row b * D/2 + r of the model."""
    size = len(rows) // heads
    pairs = [(r, b) for r in range(size // 2) for b in (0, 1)]
    return rows[[h * size + b * size // 2 + r for h in range(heads) for r, b in pairs]]


@pytest.fixture
def split(tmp_path, rng):
    """The three files, and each layer's weights."""
    stored = {f"blk.{i}.ffn_up": stored_as("Q8_0", rng.random((4, 32), "f4")) for i in range(6)}
    tensors = {f"{name}.weight": tensor for name, (tensor, _) in stored.items()}
    save_gguf(tmp_path / "m.gguf", tensors, split_max_tensors=2)
    return sorted(tmp_path.iterdir()), {name: floats for name, (_, floats) in stored.items()}


@pytest.mark.parametrize("number", [0, 2])
def test_any_file_of_a_split_model_opens_them_all(split, number):
    files, weights = split
    checkpoint = Checkpoint(files[number])
    assert checkpoint.layers == tuple(weights)
    assert checkpoint.config["general.architecture"] == "llama"
    for name, expected in weights.items():
        assert_array_equal(checkpoint.layer(name).dequantize(), expected)


def test_a_missing_swapped_or_renamed_split_is_named(split):
    first, second, third = split[0]
    third.replace(second)
    with pytest.raises(dnn.InvalidArguments, match=f"{second.name} has split.no"):
        Checkpoint(first)
    second.unlink()
    with pytest.raises(dnn.InvalidArguments, match=r"m-00002-of-00003\.gguf is missing"):
        Checkpoint(first)
    with pytest.raises(dnn.InvalidArguments, match="is one of 3 files"):
        Checkpoint(first.rename(first.with_name("model.gguf")))


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q8_0", "MXFP4"])
@pytest.mark.parametrize(("architecture", "heads"), [("llama", (4, 2)), ("granite", (4,))])
def test_q_and_k_come_in_the_models_order(tmp_path, rng, architecture, heads, kind):
    tensors, expected = {}, {}
    for part, count in [("q", heads[0]), ("k", heads[-1]), ("v", None)]:
        name, rows = f"blk.0.attn_{part}", 8 * (count or 2)
        (data, _), floats = stored_as(kind, rng.standard_normal((rows, 64), "f4"))
        bias = rng.random(rows, "f4")
        order = interleaved(np.arange(rows), count) if count else np.arange(rows)
        tensors |= {f"{name}.weight": (data[order], kind), f"{name}.bias": bias[order]}
        expected[name] = floats, bias, order
    path = save_gguf(tmp_path / "m.gguf", tensors, architecture, heads)
    checkpoint, as_stored = Checkpoint(path), Checkpoint(path, {"interleaved_rope": True})
    for name, (floats, bias, order) in expected.items():
        assert_array_equal(checkpoint.tensor(f"{name}.weight"), floats)
        assert_array_equal(as_stored.tensor(f"{name}.weight"), floats[order])
        layer = checkpoint.layer(name)
        assert_array_equal(layer.bias, bias)
        assert_array_equal(layer.dequantize()[order], as_stored.layer(name).dequantize())


def test_rows_stay_where_the_converter_left_them_or_the_heads_are_unknown(tmp_path, rng):
    tensors = {"blk.0.attn_q.weight": (floats := rng.random((16, 4), "f4"))}
    qwen = Checkpoint(save_gguf(tmp_path / "qwen.gguf", tensors, "qwen2", (2,)))
    assert_array_equal(qwen.tensor("blk.0.attn_q.weight"), floats)
    with pytest.warns(UserWarning, match=r"no llama\.attention\.head_count"):
        Checkpoint(save_gguf(tmp_path / "llama.gguf", tensors)).tensor("blk.0.attn_q.weight")


def test_a_layers_other_tensors_are_used_or_refused(tmp_path, rng):
    tensor, floats = stored_as("Q8_0", rng.random((4, 32), "f4"))
    divisors = (2.0 ** rng.integers(-3, 4, 32)).astype("f4")
    tensors = {"blk.0.ffn_down.weight": tensor, "blk.0.ffn.act.scales": divisors}
    tensors |= {"blk.0.ffn_up.weight": tensor, "blk.0.ffn_up.scale": np.full(1, 2, "f4")}
    checkpoint = Checkpoint(save_gguf(tmp_path / "m.gguf", tensors, "mpt"))
    assert_array_equal(checkpoint.layer("blk.0.ffn_down").dequantize(), floats / divisors)
    with pytest.raises(dnn.Unimplemented, match=r"tensor 'blk\.0\.ffn_up\.scale'"):
        checkpoint.layer("blk.0.ffn_up")
