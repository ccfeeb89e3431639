import numpy as np
import pytest
from harness import assert_within, execute, random_arguments

import dnnpy as dnn
from dnnpy import RUNTIME, Attr, MemoryDesc
from dnnpy.post_ops import Eltwise

torch = pytest.importorskip("torch")


def autograd(src, weights, diff_dst):
    src, weights = (torch.tensor(each, requires_grad=True) for each in (src, weights))
    bias = torch.zeros(len(weights), dtype=torch.float64, requires_grad=True)
    dst = torch.nn.functional.linear(src.flatten(1 - weights.ndim), weights.flatten(1), bias)
    dst.backward(torch.tensor(diff_dst))
    gradients = {"diff_src": src.grad, "diff_weights": weights.grad, "diff_bias": bias.grad}
    return {name: gradient.numpy() for name, gradient in gradients.items()}


def check_gradients(pd, stream, rng, descs=None):
    actual = {**pd.args, **(descs or {})}
    shapes = {name.removeprefix("diff_"): desc for name, desc in actual.items()}
    values = random_arguments(rng, shapes)
    operands = values["src"], values["weights"], values["dst"]
    expected, magnitudes = autograd(*operands), autograd(*map(np.abs, operands))
    results = execute(pd, stream, {**values, "diff_dst": values["dst"]}, descs)
    for name, result in results.items():
        error = magnitudes[name] * 2.0**-20
        assert_within(result, expected[name], error, {}, Attr(), actual[name].dtype)


@pytest.mark.parametrize(
    ("src", "weights", "tags", "dtype"),
    [
        ((37, 19), (21, 19), ("any", "any", "any"), "f32"),
        ((2, 5, 19), (7, 19), ("bac", "ba", None), "bf16"),
        ((3, 19, 2, 3), (7, 19, 2, 3), ("nChw16c", "OIhw16i16o", "ba"), "f32"),
        ((3, 1, 2, 3), (7, 1, 2, 3), ("nChw8c", "any", None), "f16"),
        ((3, 3, 2), (7, 3, 2), ("aBC4b2c", "aBC4b2c", None), "f32"),
        ((0, 5), (7, 5), (None, None, None), "f32"),
    ],
)
def test_gradients_equal_autograd(engine, stream, rng, src, weights, tags, dtype):
    dst = (*src[: 1 - len(weights)], weights[0])
    descs = [MemoryDesc(d, dtype, tag) for d, tag in zip((src, weights, dst), tags, strict=True)]
    check_gradients(dnn.FullyConnectedBackwardDataDesc(engine, *descs), stream, rng)
    pd = dnn.FullyConnectedBackwardWeightsDesc(engine, *descs, MemoryDesc(dst[-1:], "f32", "any"))
    assert pd.outputs == ("diff_weights", "diff_bias")
    check_gradients(pd, stream, rng)


def test_runtime_batch_and_sequence(engine, stream, rng):
    def rows(*dims):
        return MemoryDesc((*dims, 24), "f32"), MemoryDesc((*dims, 8), "f32")

    src, diff_dst = rows(RUNTIME, RUNTIME)
    weights, bias = MemoryDesc((8, 24), "f32"), MemoryDesc((8,), "f32")
    pd = dnn.FullyConnectedBackwardWeightsDesc(engine, src, weights, diff_dst, bias)
    for dims in ((1, 1), (3, 11)):
        check_gradients(pd, stream, rng, dict(zip(("src", "diff_dst"), rows(*dims), strict=True)))


def test_stochastic_rounding_of_a_gradient_is_unbiased(engine, stream):
    dims = (1, 64, 2), (32, 64, 2), (1, 32)
    descs = map(MemoryDesc, dims, ("f32", "bf16", "f32"))
    attr = Attr(rounding={"diff_weights": "stochastic"})
    pd = dnn.FullyConnectedBackwardWeightsDesc(engine, *descs, attr=attr)
    values = {"src": np.full(dims[0], 1 + 2.0**-9), "diff_dst": np.ones(dims[2])}
    result = execute(pd, stream, {**values, "rounding_seed": [[[7]]]})["diff_weights"]
    assert set(result.flat) == {1, 1 + 2.0**-7}
    assert np.mean(result > 1) == pytest.approx(0.25, abs=0.03)


def test_post_ops_are_refused(engine):
    descs = (MemoryDesc(dims, "f32") for dims in ((2, 3), (4, 3), (2, 4)))
    with pytest.raises(dnn.Unimplemented, match="post_ops, which only the forward direction"):
        dnn.FullyConnectedBackwardDataDesc(engine, *descs, Attr(post_ops=[Eltwise("relu")]))
