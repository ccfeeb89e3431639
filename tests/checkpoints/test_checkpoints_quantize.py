"""The quantizer, and the value that it shares with the importers."""

import attrs
import ml_dtypes
import numpy as np
import pytest
from checkpoint_harness import check_on_device, describe, run

import dnnpy as dnn
from dnnpy.checkpoints import FloatWeights, QuantizedWeights, quantize, stack

STEPS = {"u4": 15, "s4": 7, "u8": 255, "s8": 127}


@pytest.mark.parametrize("scale_dtype", ["f16", "bf16", "f32"])
@pytest.mark.parametrize("group_size", [1, 7, 32, 1000, None])
@pytest.mark.parametrize("dtype", STEPS)
def test_no_weight_moves_by_more_than_half_a_tight_step(rng, dtype, group_size, scale_dtype):
    weights = rng.standard_normal((9, 75)).astype(np.float32)
    weights[0], weights[1], weights[2], weights[3] = 0, 3, abs(weights[2]), weights[3] * 1e-9
    layer = quantize(weights, dtype, group_size, scale_dtype=scale_dtype)
    assert (layer.desc.dtype, layer.zero_points is None) == (dtype, dtype[0] == "s")
    length = min(group_size or 75, 75)
    for group, start in enumerate(range(0, 75, length)):
        columns = slice(start, start + length)
        part, scale = weights[:, columns], layer.scales[:, [group]].astype(float)
        zero = 0 if dtype[0] == "s" else layer.zero_points[:, [group]].astype(float)
        restored = (layer.values[:, columns].astype(float) - zero) * scale
        assert (abs(restored - part) <= scale / 2).all()
        np.testing.assert_array_equal(layer.dequantize()[:, columns], restored.astype(np.float32))
        span = (
            abs(part).max(1) if dtype[0] == "s" else part.max(1, initial=0) - part.min(1, initial=0)
        )
        assert (scale[1:, 0] <= span[1:] / STEPS[dtype] * 1.01 + 2.0**-24).all()


@pytest.mark.parametrize("dtype", ["u4", "s4"])
def test_the_search_beats_the_scale_that_spans_each_group(rng, dtype):
    groups = rng.standard_t(5, (2000, 32))
    low, high = groups.min(1, keepdims=True), groups.max(1, keepdims=True)
    step = (high - low) / 15 if dtype == "u4" else np.maximum(low / -8, high / 7)
    plain = np.square(np.rint(groups / step) * step - groups).mean()
    assert np.square(quantize(groups, dtype).dequantize() - groups).mean() < 0.97 * plain


def test_the_default_is_closer_than_q4_0(rng):
    gguf = pytest.importorskip("gguf")
    weights, kind = rng.standard_normal((64, 1024), "f4"), gguf.GGMLQuantizationType.Q4_0
    theirs = gguf.dequantize(gguf.quantize(weights, kind), kind)
    assert np.std(quantize(weights, "u4", 32).dequantize() - weights) < np.std(theirs - weights)


def test_rows_are_quantized_alike_however_many_there_are(rng):
    weights = rng.standard_normal((600, 2000)).astype(ml_dtypes.bfloat16)
    whole, tail = quantize(weights).dequantize(), quantize(weights[500:]).dequantize()
    np.testing.assert_array_equal(whole[500:], tail)


@pytest.mark.parametrize(
    ("dtype", "group_size"), [("u4", 32), ("s4", 20), ("u8", None), ("s8", 64)]
)
def test_uploaded_weights_compute_the_layer(stream, rng, dtype, group_size):
    bias = rng.standard_normal(24).astype(np.float32)
    layer = quantize(rng.standard_normal((24, 150)), dtype, group_size, bias=bias)
    check_on_device(stream, layer, layer.dequantize(), bias)


def test_attr_keeps_the_callers_settings(rng):
    relu = dnn.post_ops.Eltwise("relu")
    attr = quantize(rng.random((4, 64))).attr(post_ops=[relu], scales={"dst": dnn.Quant()})
    assert (attr.post_ops, set(attr.scales)) == ((relu,), {"weights", "dst"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scales": dnn.Quant()}, "scales=.* must map argument names"),
        ({"scales": np.ones(4)}, "scales=.* must map argument names"),
        ({"zero_points": [1]}, "zero_points=.* must map argument names"),
        ({"scales": {"weights": dnn.Quant()}}, r"scales\['weights'\] is .* leave it out"),
        ({"postops": []}, "'postops'; the nearest names are 'post_ops'"),
    ],
)
def test_attr_names_a_setting_that_it_cannot_merge(rng, settings, message):
    layer = quantize(rng.random((4, 64)))
    assert layer.attr(scales=layer.attr().scales) == layer.attr()
    with pytest.raises(dnn.InvalidArguments, match=message):
        layer.attr(**settings)


@pytest.mark.parametrize("make", [FloatWeights, lambda floats: quantize(floats, "s8", None)])
def test_a_matmul_would_transpose_a_square_layer_so_is_refused(stream, rng, make):
    layer, x = make(rng.random((8, 8), np.float32)), dnn.MemoryDesc((2, 8), "f32")
    pd = dnn.MatmulDesc(stream.engine, x, layer.desc, x, attr=layer.attr())
    with pytest.raises(dnn.InvalidArguments, match="FullyConnectedDesc, not MatmulDesc"):
        layer.upload(stream, pd)
    with pytest.raises(dnn.InvalidArguments, match=r"must be a dnnpy\.Stream, not Engine"):
        layer.upload(stream.engine, describe(stream.engine, layer))


@pytest.mark.parametrize(
    ("weights", "settings", "message"),
    [
        (np.ones(4), {}, r"weights has shape \[4\], but needs \[OC, IC\]"),
        (np.ones((0, 4)), {}, r"weights has shape \[0, 4\]"),
        ([[1.0]], {}, "weights must be a numpy array, not list"),
        (np.ones((2, 2), int), {}, "weights has dtype int64"),
        (np.array([[1, np.nan]]), {}, r"weights\[0, 1\] is nan"),
        (np.full((1, 1), 1e9), {}, "too large for scale_dtype='f16'"),
        (np.ones((2, 2)), {"dtype": "f16"}, "dtype='f16' must be one of u4, s4, u8, s8"),
        (np.ones((2, 2)), {"group_size": 0}, "group_size=0"),
        (np.ones((2, 2)), {"bias": np.ones(3)}, r"bias has shape \[3\], but needs \[2\]"),
    ],
)
def test_bad_input_is_named(weights, settings, message):
    with pytest.raises(dnn.InvalidArguments, match=message):
        quantize(weights, **settings)


def test_a_descriptor_of_other_weights_is_refused(stream, rng):
    weights = rng.standard_normal((8, 100))
    layer = quantize(weights, "u4", 64, bias=np.ones(8, np.float32))
    for other, message in [
        (attrs.evolve(layer, bias=None), "bias is None in the descriptor"),
        (attrs.evolve(layer, zero_points=None), "weights_zero_points is None in the descriptor"),
        (attrs.evolve(layer, group_size=50), r"groups=\(1, 50\)"),
        (quantize(weights, "s4", 64), "weights is .*s4.* in the descriptor"),
    ]:
        with pytest.raises(dnn.InvalidArguments, match=message):
            layer.upload(stream, describe(stream.engine, other))


def test_an_input_order_must_cover_the_inputs():
    with pytest.raises(dnn.InvalidArguments, match="every input"):
        QuantizedWeights(np.ones((1, 3), np.int8), np.ones((1, 1)), input_order=np.array([0, 2, 2]))


def test_float_weights_are_rounded_to_their_dtype_on_upload(stream, rng):
    weights, bias = rng.standard_normal((40, 6), np.float32), np.arange(40, dtype=np.float32)
    layer, rounded = FloatWeights(weights, "f16", bias=bias), weights.astype(np.float16)
    np.testing.assert_array_equal(layer.dequantize(), rounded)
    np.testing.assert_array_equal(run(stream, layer, np.eye(6)), rounded.T + bias)
    with pytest.raises(dnn.InvalidArguments, match=r"weights is .*f32.* in the descriptor"):
        layer.upload(stream, describe(stream.engine, FloatWeights(weights, bias=bias)))
    with pytest.raises(dnn.InvalidArguments, match="dtype='u4' must be"):
        FloatWeights(weights, "u4")


@pytest.mark.parametrize("make", [quantize, FloatWeights])
def test_stacked_layers_keep_their_weights_and_biases(rng, make):
    biases = np.full(2, 3, ml_dtypes.bfloat16), None, np.full(2, 5, np.float16)
    layers = [make(rng.standard_normal((2, 200)), bias=bias) for bias in biases]
    whole = stack(layers)
    np.testing.assert_array_equal(whole.dequantize(), np.vstack([x.dequantize() for x in layers]))
    assert whole.bias.tolist() == [3, 3, 0, 0, 5, 5]


def test_layers_that_are_stored_differently_are_not_stacked(rng):
    weights = rng.standard_normal((4, 64))
    layer = quantize(weights, "u4", 32)
    for other, message in [
        (FloatWeights(weights), "differ in type"),
        (quantize(weights[:, :60], "u4", 32), "number of inputs"),
        (attrs.evolve(layer, group_size=40), "groups"),
        (attrs.evolve(layer, zero_points=None), "zero points"),
        (attrs.evolve(layer, input_order=rng.permutation(64)), "input_order"),
        (weights, r"layers\[1\] must be"),
    ]:
        with pytest.raises(dnn.InvalidArguments, match=message):
            stack([layer, other])
