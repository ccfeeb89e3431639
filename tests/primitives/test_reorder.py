"""Reorder's attributes and edges. test_matmul_properties.py has the random problems."""

import numpy as np
import pytest
from harness import execute, rounded
from matmul_harness import assert_every_kernel_gives, each_kernel

import dnnpy as dnn
from dnnpy import RUNTIME, Attr, Quant
from dnnpy import MemoryDesc as Desc
from dnnpy.post_ops import Sum


def assert_reorders_give(stream, src, dst, attr, values, expected):
    problem = {"src": src, "dst": dst, "attr": attr}
    assert_every_kernel_gives(stream, problem, values, dnn.ReorderDesc, dst=expected)


def test_the_sum_is_read_raw_and_added_before_the_dst_scale(stream, rng):
    attr = Attr(
        scales={"src": Quant(3, (4, 1), "e8m0"), "dst": Quant(2)},
        zero_points={"src": Quant(1, dtype="u4"), "dst": Quant()},
        post_ops=[Sum(0.5)],
    )
    values = {
        "src": rng.integers(0, 16, (7, 5)),
        "src_scales": 2.0 ** rng.integers(-1, 3, (2, 5)),
        "src_zero_points": rng.integers(0, 16, (7, 1)),
        "dst": rng.integers(-128, 128, (7, 5)),
        "dst_scales": np.array([[0.25, 0.5, 1, -2, 4]]),
        "dst_zero_points": 3,
    }
    real = values["src_scales"].repeat(4, 0)[:7] * (values["src"] - values["src_zero_points"])
    expected = rounded((real + 0.5 * values["dst"]) / values["dst_scales"] + 3, "s8")
    src, dst = Desc((7, 5), "u4", "ba"), Desc((7, 5), "s8", "Ab4a")
    assert_reorders_give(stream, src, dst, attr, values, expected)


@pytest.mark.parametrize("dims", [(), (3, 0)])
def test_a_scalar_and_an_empty_tensor(stream, dims):
    assert_reorders_give(stream, Desc(dims, "f32"), Desc(dims, "u4"), None, {"src": 6.5}, 6)


def test_runtime_extents_with_groups_and_a_padded_four_bit_dst(stream, rng):
    def problem(rows, columns):
        src, dst = Desc((rows, columns), "f16"), Desc((rows, columns), "s4", "aB4b")
        return {"src": src, "dst": dst, "attr": Attr({"dst": Quant(3, (1, 4))})}

    for pd in each_kernel(stream.engine, problem(RUNTIME, RUNTIME), dnn.ReorderDesc):
        for dims in ((3, 9), (1, 8), (5, 1)):
            actual = dnn.ReorderDesc(stream.engine, **problem(*dims)).args
            src = rng.integers(-20, 21, dims)
            scales = 2.0 ** rng.integers(0, 3, actual["dst_scales"].dims)
            result = execute(pd, stream, {"src": src, "dst_scales": scales}, actual)["dst"]
            expected = rounded(src / scales.repeat(4, 1)[:, : dims[1]], "s4")
            np.testing.assert_array_equal(result, expected, pd.impl)


@pytest.mark.parametrize("tag", ["ab", "ba"])
def test_a_change_of_layout_keeps_every_bit(stream, rng, tag):
    bits = rng.integers(0, 2**16, (32, 48), np.uint16)
    bits[0, :3] = 0x7C01, 0xFE5A, 0x8000  # A signalling NaN, a payload, and -0.
    src = dnn.Memory.from_numpy(stream.engine, bits.view(np.float16))
    problem = {"src": src.desc, "dst": Desc(bits.shape, "f16", tag)}
    for pd in each_kernel(stream.engine, problem, dnn.ReorderDesc):
        dst = dnn.Memory.from_numpy(stream.engine, np.zeros(bits.shape), problem["dst"])
        pd.create().execute(stream, src=src, dst=dst)
        np.testing.assert_array_equal(dst.numpy().view(np.uint16), bits, pd.impl)


@pytest.mark.parametrize(("src_type", "dst_type"), [("f32", "s32"), ("s4", "u4")])
def test_in_place(stream, rng, src_type, dst_type):
    values = rng.integers(-8, 8, (6, 37))
    problem = {"src": Desc(values.shape, src_type), "dst": Desc(values.shape, dst_type)}
    for pd in each_kernel(stream.engine, problem, dnn.ReorderDesc):
        src = dnn.Memory.from_numpy(stream.engine, values, problem["src"])
        dst = src.view(problem["dst"])
        pd.create().execute(stream, src=src, dst=dst)
        np.testing.assert_array_equal(dst.numpy(), rounded(values, dst_type), pd.impl)


@pytest.mark.opencl
def test_only_the_function_takes_a_memory_of_another_context(stream):
    values = np.arange(6).reshape(2, 3)
    foreign = dnn.Memory.from_numpy(dnn.Engine(), values, Desc((2, 3), "f32", "ba"))
    result = dnn.reorder(stream, foreign, Desc((2, 3), "u8"))
    assert result.engine is stream.engine
    np.testing.assert_array_equal(result.numpy(), values)
    primitive = dnn.ReorderDesc(stream.engine, foreign.desc, result.desc).create()
    with pytest.raises(dnn.InvalidArguments, match="src belongs to another engine"):
        primitive.execute(stream, src=foreign, dst=result)
