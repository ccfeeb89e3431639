import ml_dtypes
import numpy as np
import pyopencl.array
import pytest

import dnnpy as dnn
from dnnpy import Attr, Memory, MemoryDesc, Quant
from dnnpy.post_ops import Eltwise, Sum


def whole_numbers(rng, shape, dtype=np.float32):
    """Their sums are exact in every type."""
    return rng.integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize(
    ("a", "b", "bias"),
    [
        ((3, 4), (4, 5), (5,)),
        ((4,), (4,), ()),
        ((4,), (2, 4, 5), (2, 1)),
        ((2, 3, 4), (4,), (3,)),
        ((2, 1, 3, 4), (3, 4, 5), (3, 1)),
        ((3, 0), (0, 5), (5,)),
        ((0, 4), (4,), ()),
        ((0,), (0,), ()),
    ],
)
def test_shapes_follow_numpy(stream, rng, a, b, bias):
    a, b, bias = (whole_numbers(rng, shape) for shape in (a, b, bias))
    np.testing.assert_array_equal(dnn.matmul(a, b, bias, stream=stream), a @ b + bias, strict=True)


@pytest.mark.parametrize(
    ("left", "right", "asked", "expected"),
    [
        (np.float16, ml_dtypes.int4, None, np.float16),
        (np.float16, ml_dtypes.bfloat16, None, np.float32),
        (np.float32, np.float64, None, np.float64),
        (np.int8, np.int64, None, np.int32),
        (np.int8, np.int8, "f16", np.float16),
    ],
)
def test_the_results_type(stream, rng, left, right, asked, expected):
    a, b = whole_numbers(rng, (3, 4)), whole_numbers(rng, (4, 5))
    result = dnn.matmul(a.astype(left), b.astype(right), dtype=asked, stream=stream)
    np.testing.assert_array_equal(result, (a @ b).astype(expected), strict=True)


def test_lists_on_the_default_device():
    assert dnn.matmul([[1, 2]], [[3], [4]]).tolist() == [[11]]


def test_memories_stay_on_their_engine(engine, stream, rng):
    a, b = whole_numbers(rng, (3, 4)), whole_numbers(rng, (4, 4))
    first = dnn.matmul(Memory.from_numpy(engine, a), b, stream=stream)
    second = dnn.matmul(first, Memory.from_numpy(engine, b, MemoryDesc((4, 4), "f32", "Ab2a")))
    assert second.engine is engine
    np.testing.assert_array_equal(second.numpy(), a @ b @ b)


def test_attributes_take_arrays_and_numbers(stream, rng):
    a, b = whole_numbers(rng, (3, 8), np.int8), whole_numbers(rng, (8, 5), np.int8)
    scales = whole_numbers(rng, (2, 5)) / 4
    attr = Attr(
        scales={"weights": Quant(mask=3, groups=(4, 1), dtype="f16")},
        zero_points={"src": Quant()},
        post_ops=[Eltwise("relu")],
    )
    result = dnn.matmul(a, b, attr=attr, stream=stream, weights_scales=scales, src_zero_points=1)
    np.testing.assert_array_equal(result, np.maximum((a - 1) @ (b * scales.repeat(4, 0)), 0))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": 2.0}, "each needs at least one axis"),
        ({"a": np.ones((3, 3))}, "the axes summed over differ, 3 and 4"),
        ({"a": np.ones((2, 3, 4)), "b": np.ones((3, 4, 5))}, "batch axes do not broadcast"),
        ({"a": np.full((3, 4), 2**40)}, "a: array holds 1099511627776"),
        ({"b": np.ones((4, 5), complex)}, "b: dtype=.*complex"),
        ({"bias": np.ones(3)}, r"bias has shape \(3,\), which does not broadcast to \(3, 5\)"),
        ({"attr": Attr(post_ops=[Sum()])}, "use MatmulDesc"),
        ({"attr": Attr(scales={"src": Quant()})}, "src_scales is missing"),
        ({"out": np.ones((3, 5))}, "out is unknown"),
        ({"dst": np.ones((3, 5))}, "dst is not a keyword"),
    ],
)
def test_bad_arguments_are_named(stream, changes, message):
    with pytest.raises(dnn.InvalidArguments, match=message):
        dnn.matmul(**{"a": np.ones((3, 4)), "b": np.ones((4, 5)), "stream": stream} | changes)


@pytest.mark.opencl
def test_a_pyopencl_array_is_not_fetched_element_by_element(stream):
    array = pyopencl.array.to_device(stream.queue, np.ones((2, 2), np.float32))
    with pytest.raises(dnn.InvalidArguments, match=r"pass Memory.from_array\(b\)"):
        dnn.matmul(np.ones((2, 2)), array, stream=stream)
