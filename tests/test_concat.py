import numpy as np
import pytest
from harness import assert_within, execute, random_arguments

import dnnpy as dnn
from dnnpy import MemoryDesc
from dnnpy.post_ops import Eltwise


def sources(extents, dtype="f32", tag=None, dims=(2, None, 3, 4)):
    return [MemoryDesc([e if d is None else d for d in dims], dtype, tag) for e in extents]


def check(pd, stream, rng, misalign=0):
    values = random_arguments(rng, pd.args)
    result = execute(pd, stream, values, misalign=misalign)["dst"]
    scaled = [values[f"src_{i}"] * values.get(f"src_{i}_scales", 1) for i in range(len(pd.srcs))]
    assert_within(result, np.concatenate(scaled, pd.axis), 0, values, pd.attr, pd.args["dst"].dtype)


@pytest.mark.parametrize("types", ["f32 f32 f32", "s8 f16 bf16", "u4 u4 u4", "f64 s4 f4_e2m1"])
def test_mixed(stream, rng, types):
    a, b, c = types.split()
    srcs = sources([5, 0, 1], a, "nChw8c") + sources([3], b, "nhwc")
    dst = MemoryDesc((2, 9, 3, 4), c, "nChw16c")
    check(dnn.ConcatDesc(stream.engine, srcs, -3, dst), stream, rng)
    attr = dnn.Attr(scales={"src_2": dnn.Quant()}, post_ops=[Eltwise("exp")])
    check(dnn.ConcatDesc(stream.engine, srcs, -3, dst, attr), stream, rng)
