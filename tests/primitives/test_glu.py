"""Gate and up as one gemm. tests/gpu/test_nvidia.py has the kernels that fuse it."""

import harness
import numpy as np
import pytest
from nvidia_cases import CASES, dense, gated

import dnnpy as dnn
from dnnpy import RUNTIME, Attr, MemoryDesc, Quant
from dnnpy.checkpoints import FloatWeights, quantize, stack
from dnnpy.post_ops import Eltwise, Glu

SWIGLU = Attr(post_ops=[Glu("swish", 1)])


@pytest.mark.parametrize("name", ["u4 gated ragged", "s8 gated ragged"])
def test_every_kernel(stream, rng, name):
    harness.check_every_matmul_kernel(stream, rng, **CASES[name])


@pytest.mark.parametrize(
    "problem",
    [
        CASES["f16 gated"],
        CASES["f16 gated to u4"],
        gated(dense(5, 9, 20, "f32:f32:f32"), tag="aB8b"),
        gated(dense(5, 0, 16, "f32:f32:f32"), bias=MemoryDesc((5, 16), "f32")),
    ],
    ids=["sum", "4-bit dst", "padded dst", "K = 0"],
)
def test_with_other_steps(engine, stream, rng, problem):
    harness.check_matmul(dnn.MatmulDesc(engine, **problem), stream, rng)


def test_extents_given_at_the_call_and_a_dst_scale(engine, stream, rng):
    def descs(m, n, half):
        dims = {"src": (2, m, 24), "weights": (1, 24, n), "dst": (2, m, half)}
        return {name: MemoryDesc(each, "f32") for name, each in dims.items()}

    attr = Attr(scales={"dst": Quant()}, post_ops=[Glu("gelu_tanh"), Eltwise("relu", 0.5)])
    pd = dnn.MatmulDesc(engine, **descs(RUNTIME, RUNTIME, RUNTIME), attr=attr, impl="ref")
    for m, n in [(1, 16), (7, 26)]:
        harness.check_matmul(pd, stream, rng, descs(m, n, n // 2))
    with pytest.raises(dnn.InvalidArguments, match="N after the Glu is 8 in weights but 16 in dst"):
        harness.check_matmul(pd, stream, rng, descs(1, 16, 16))


def test_dropout_draws_by_the_columns_of_dst(engine, stream, rng):
    def dropped(n, post_ops):
        descs = [MemoryDesc(dims, "f32") for dims in ((6, 8), (8, n), (6, 12))]
        attr = Attr(post_ops=post_ops, dropout=True)
        pd = dnn.MatmulDesc(engine, *descs, attr=attr, impl="ref")
        values = harness.random_arguments(rng, pd.args)
        values |= {"dropout_probability": [[0.5]], "dropout_seed": [[7]]}
        return harness.execute(pd, stream, values)["dst"] == 0

    np.testing.assert_array_equal(dropped(24, [Glu("tanh")]), dropped(12, []))


@pytest.mark.parametrize("kind", ["f32", "u4"])
def test_interleaved_layers_make_a_gated_fc(engine, stream, rng, kind):
    def layer(bias):
        weights = rng.normal(size=(20, 64)).astype(np.float32)
        if kind == "f32":
            return FloatWeights(weights, kind, bias=bias)
        return quantize(weights, kind, 32, bias=bias)

    gate, up = layer(None), layer(rng.normal(size=20).astype(np.float32))
    both, x = stack([gate, up], interleave=True), rng.normal(size=(3, 64)).astype(np.float32)
    src, dst = dnn.Memory.from_numpy(engine, x), harness.Guarded(engine, MemoryDesc((3, 20), "f32"))
    attr = both.attr(post_ops=SWIGLU.post_ops)
    pd = dnn.FullyConnectedDesc(engine, src.desc, both.desc, dst.memory.desc, both.bias_desc, attr)
    pd.create().execute(stream, src=src, dst=dst.memory, **both.upload(stream, pd))
    g, u = (x.astype(np.float64) @ each.dequantize().T for each in (gate, up))
    np.testing.assert_allclose(dst.memory.numpy(), g / (1 + np.exp(-g)) * (u + up.bias), 1e-4, 1e-4)


def test_misuse_is_named(engine):
    square, odd = MemoryDesc((4, 4), "f32"), MemoryDesc((5, 4), "f32")
    layers = [FloatWeights(np.ones((rows, 4), np.float32), "f32") for rows in (2, 3)]
    for message, call in {
        "must come first": lambda: Attr(post_ops=[Eltwise("relu"), Glu("relu")]),
        "only for matmul and fc": lambda: dnn.SoftmaxDesc(engine, square, attr=SWIGLU),
        "use MatmulDesc": lambda: dnn.matmul(np.ones((4, 4)), np.ones((4, 4)), attr=SWIGLU),
        r"dst must be \(4, 2\)": lambda: dnn.FullyConnectedDesc(engine, *[square] * 3, attr=SWIGLU),
        "weights have 5": lambda: dnn.FullyConnectedDesc(engine, square, odd, square, attr=SWIGLU),
        "cannot be interleaved": lambda: stack(layers, interleave=True),
    }.items():
        with pytest.raises(dnn.InvalidArguments, match=message):
            call()
