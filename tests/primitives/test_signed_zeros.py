"""-0.0 equals 0.0, and no cache may take one for the other."""

import numpy as np
import pytest

import dnnpy as dnn
from dnnpy import MemoryDesc
from dnnpy.post_ops import Binary, Eltwise, Sum

ZEROS = (0.0, -0.0, 0.0)


def run(stream, pd, src, old=np.nan, **numbers):
    given, dst = (
        dnn.Memory.from_numpy(stream.engine, np.broadcast_to(values, (8,)), pd.args["src"])
        for values in (src, old)
    )
    pd.create().execute(stream, src=given, dst=dst, **numbers)
    return dst.numpy().astype(float)


def assert_same_zeros(got, expected):
    assert not got.any()
    np.testing.assert_array_equal(np.signbit(got), np.broadcast_to(np.signbit(expected), (8,)))


def test_an_activations_constants(engine, stream, rng):
    desc, x = MemoryDesc((8,), "f32"), -rng.uniform(1, 2, 8)
    for zero in ZEROS:
        linear = dnn.EltwiseDesc(engine, "linear", desc, desc, alpha=0.0, beta=zero)
        attr = dnn.Attr(post_ops=[Eltwise("linear", zero, -0.0)])
        assert_same_zeros(run(stream, linear, x), x * 0.0 + zero)
        assert_same_zeros(run(stream, dnn.ReorderDesc(engine, desc, desc, attr), x), x * zero)


def test_a_sums_zero_point(engine, stream):
    desc = MemoryDesc((8,), "f32")
    for zero in ZEROS:
        pd = dnn.ReorderDesc(engine, desc, desc, dnn.Attr(post_ops=[Sum(1, zero)]))
        assert_same_zeros(run(stream, pd, -0.0, old=-0.0), -0.0 + (-0.0 - zero))


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "f64"])
@pytest.mark.parametrize("kind", [float, np.float32])
def test_a_number_given_with_the_call(engine, stream, rng, dtype, kind):
    desc, x = MemoryDesc((8,), "f32"), rng.normal(size=8)
    attr = dnn.Attr(post_ops=[Binary("mul", MemoryDesc((1,), dtype))])
    pd = dnn.ReorderDesc(engine, desc, desc, attr)
    for zero in ZEROS:
        assert_same_zeros(run(stream, pd, x, post_op_0=kind(zero)), x * zero)
