"""Calls written as for oneDNN are told what to write, and that advice works."""

import re

import numpy as np
import pytest

import dnnpy as dnn
from dnnpy import MemoryDesc

SRC, WEIGHTS, DST = (MemoryDesc(dims, "f32") for dims in ((3, 8), (8, 8), (3, 8)))
ROW, VECTOR, ATTR = MemoryDesc((1, 8), "f32"), MemoryDesc((8,), "f32"), dnn.Attr()
ENGINE, HINT = object(), object()
MATMUL = "MatmulDesc(engine, src, weights, dst, bias, attr): bias follows dst"
FC = "FullyConnectedDesc(engine, src, weights, dst, bias, attr): bias follows dst"
BACKWARD = (
    "FullyConnectedBackwardWeightsDesc(engine, src, diff_weights, diff_dst, diff_bias, attr): "
    "diff_bias follows diff_dst"
)


@pytest.mark.parametrize(
    ("advice", "args"),
    [
        (MATMUL, (SRC, WEIGHTS, ROW, DST)),
        (MATMUL, (SRC, WEIGHTS, VECTOR, DST, ATTR)),
        (MATMUL, (SRC, WEIGHTS, None, DST)),
        (MATMUL, (SRC, WEIGHTS, MemoryDesc((), "f32"), DST)),
        (MATMUL, (SRC, WEIGHTS, DST, ATTR)),
        (FC, (SRC, WEIGHTS, VECTOR, DST)),
        (FC, ("forward_inference", SRC, WEIGHTS, VECTOR, DST, ATTR)),
        (BACKWARD, (SRC, WEIGHTS, VECTOR, DST)),
        (BACKWARD, (SRC, WEIGHTS, VECTOR, DST, HINT)),
        ("FullyConnectedBackwardDataDesc(engine, diff_src, weights,", (SRC, WEIGHTS, DST, HINT)),
        ("ConcatDesc(engine, srcs, axis, dst, attr)", (1, [SRC, SRC])),
        ("ConcatDesc(engine, srcs, axis, dst, attr)", (DST, 1, [SRC])),
        ("ReorderDesc(engine, src, dst, attr)", (SRC, ENGINE, DST)),
        ("ReorderDesc(engine, src, dst, attr)", (SRC, ENGINE, DST, ATTR)),
        ("EltwiseDesc(engine, alg, src, dst, alpha,", ("forward", "eltwise_relu", SRC, DST)),
        ("EltwiseBackwardDesc(engine, alg, data, diff_dst,", ("relu", SRC, DST, SRC, 0, 0, HINT)),
        ("BinaryDesc(engine, alg, src_0, src_1, dst, attr)", ("select", SRC, SRC, SRC, DST)),
        ("SoftmaxDesc(engine, src, dst, axis, attr)", ("forward", "softmax_log", SRC, DST, 1)),
        ("SoftmaxDesc(engine, src, dst, axis, attr)", ("softmax_accurate", SRC, DST, 1)),
        ("RmsNormDesc(engine, src, weights, dst, attr)", ("forward", SRC, DST, 1e-5)),
    ],
)
def test_arguments_in_onednns_order(engine, advice, args):
    kind = getattr(dnn, advice.partition("(")[0])
    with pytest.raises(dnn.InvalidArguments, match=re.escape(f"write {advice}")):
        kind(engine, *(engine if arg is ENGINE else arg for arg in args))


def test_a_bias_by_position_before_a_dst_by_name(engine):
    with pytest.raises(dnn.InvalidArguments, match=re.escape(MATMUL)):
        dnn.MatmulDesc(engine, SRC, WEIGHTS, ROW, dst=DST)


def test_other_mistakes_get_no_such_advice(engine):
    with pytest.raises(dnn.InvalidArguments, match=r"K is 8 in src but 3 in weights$"):
        dnn.MatmulDesc(engine, SRC, SRC, DST, ROW)
    with pytest.raises(TypeError, match="biass"):
        dnn.MatmulDesc(engine, SRC, WEIGHTS, DST, biass=ROW)


@pytest.mark.parametrize("quant", [dnn.Quant(0b10), dnn.Quant(0b11, (4, 1))])
def test_flat_scales(engine, stream, rng, quant):
    pd = dnn.MatmulDesc(engine, SRC, WEIGHTS, DST, attr=dnn.Attr(scales={"weights": quant}))
    wanted = pd.args["weights_scales"]
    src, weights, scales = (rng.integers(-9, 9, desc.dims) for desc in (SRC, WEIGHTS, wanted))
    array = scales.ravel().astype(np.float32)
    flat = dnn.Memory.from_numpy(engine, array)
    tensors = {"src": src, "weights": weights, "dst": np.full(DST.dims, np.nan)}
    args = {name: dnn.Memory.from_numpy(engine, v, pd.args[name]) for name, v in tensors.items()}
    for given, advice in (
        (flat, "pass memory.view(pd.args['weights_scales'])"),
        (array, "pass Memory.from_numpy(engine, array, pd.args['weights_scales'])"),
    ):
        with pytest.raises(dnn.InvalidArguments, match=re.escape(advice)):
            pd.create().execute(stream, **args, weights_scales=given)
    if quant.groups:
        with pytest.raises(dnn.InvalidArguments, match=re.escape("np.reshape(array, (2, 8))")):
            dnn.Memory.from_numpy(engine, array, wanted)
    pd.create().execute(stream, **args, weights_scales=flat.view(wanted))
    expected = src @ (weights * np.repeat(scales, 8 // len(scales), axis=0))
    np.testing.assert_array_equal(args["dst"].numpy(), expected)
