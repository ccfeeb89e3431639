"""dot, gemv and gemm, judged on whole buffers, so that a write between the rows shows."""

import ctypes
import ctypes.util
import inspect
import itertools
import threading
from fractions import Fraction

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest
from harness import rounded

import dnnpy as dnn
from dnnpy import Memory, MemoryDesc, blas

COMPLETE = cl.command_execution_status.COMPLETE
ROUNDING = {"f64": 2.0**-53, "f32": 2.0**-24, "f16": 2.0**-11}


class Stored:
    """A matrix in a flat buffer whose other elements are NaN."""

    def __init__(self, stream, rng, dims, ld, offset, dtype="f32", as_array=False):
        self.dtype = dtype
        self.places = offset + ld * np.arange(dims[0])[:, None] + np.arange(dims[1])
        self.values = rounded(rng.normal(size=dims), dtype)
        flat = np.full(self.places.max() + 4, np.nan, dnn.DType(dtype).numpy)
        flat[self.places] = self.values
        if as_array and stream.engine.runtime == "opencl":
            self.operand = cl_array.to_device(cl.CommandQueue(stream.engine.context), flat)
        else:
            self.operand = Memory.from_numpy(stream.engine, flat)

    def check(self, left, right, alpha=1, beta=0):
        flat = self.operand.numpy() if isinstance(self.operand, Memory) else self.operand.get()
        assert np.isnan(np.delete(flat, self.places)).all()
        expected = alpha * left @ right + beta * self.values
        terms = abs(alpha) * abs(left) @ abs(right) + abs(beta * self.values)
        bound = terms * 16 * min(ROUNDING[self.dtype], ROUNDING["f32"])
        bound += abs(expected) * ROUNDING[self.dtype]
        np.testing.assert_array_less(abs(flat[self.places] - expected), bound)


def memories(engine, *arrays):
    return [Memory.from_numpy(engine, np.asarray(array, np.float32)) for array in arrays]


@pytest.mark.parametrize(
    ("dtype", "trans_a", "trans_b", "as_array"),
    [
        ("f32", False, False, False),
        ("f32", True, True, True),
        ("f16", True, False, False),
        ("f16", False, True, True),
        ("f64", False, False, True),
    ],
)
def test_gemm(stream, rng, dtype, trans_a, trans_b, as_array):
    m, n, k = 19, 21, 37
    a = Stored(stream, rng, (k, m) if trans_a else (m, k), 40, 3, dtype, as_array)
    b = Stored(stream, rng, (n, k) if trans_b else (k, n), 39, 8, dtype, as_array)
    c = Stored(stream, rng, (m, n), 23, 5, dtype, as_array)
    blas.gemm(
        stream, m, n, k, a.operand, b.operand, c.operand, alpha=0.7, beta=-1.3, trans_a=trans_a,
        trans_b=trans_b, lda=40, ldb=39, ldc=23, a_offset=3, b_offset=8, c_offset=5,
    )  # fmt: skip
    c.check(a.values.T if trans_a else a.values, b.values.T if trans_b else b.values, 0.7, -1.3)


@pytest.mark.parametrize(("dtype", "trans_a"), [("f32", False), ("f16", True)])
def test_gemv(stream, rng, dtype, trans_a):
    a = Stored(stream, rng, (45, 70), 72, 1, dtype)
    op_a = a.values.T if trans_a else a.values
    x = Stored(stream, rng, (op_a.shape[1], 1), 2, 4, dtype)
    y = Stored(stream, rng, (op_a.shape[0], 1), 3, 2, dtype, as_array=True)
    blas.gemv(
        stream, 45, 70, a.operand, x.operand, y.operand, alpha=-2, beta=0.5, trans_a=trans_a,
        lda=72, incx=2, incy=3, a_offset=1, x_offset=4, y_offset=2,
    )  # fmt: skip
    y.check(op_a, x.values, -2, 0.5)


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_dot(stream, rng, dtype):
    x, y = Stored(stream, rng, (3001, 1), 1, 7, dtype), Stored(stream, rng, (3001, 1), 3, 0, dtype)
    result = Stored(stream, rng, (1, 1), 1, 2, dtype)
    blas.dot(
        stream, 3001, x.operand, y.operand, result.operand, incy=3, x_offset=7, result_offset=2
    )
    result.check(x.values.T, y.values)


def test_f16_sums_in_f32(engine, stream):
    ones = Memory.from_numpy(engine, np.full(8192, 100, np.float16))
    (result,) = memories(engine, np.nan)
    blas.dot(stream, 8192, ones, ones, result)
    assert result.numpy() == 8192 * 100 * 100


def test_a_zero_factor_leaves_its_term_unread(engine, stream):
    a, b, c = memories(engine, np.ones((3, 7)), np.ones((7, 5)), np.full((3, 5), np.nan))
    blas.gemm(stream, 3, 5, 7, a, b, c)
    np.testing.assert_array_equal(c.numpy(), 7)
    a.write(stream, np.full((3, 7), np.nan))
    blas.gemm(stream, 3, 5, 7, a, b, c, alpha=0, beta=2)
    np.testing.assert_array_equal(c.numpy(), 14)
    blas.gemm(stream, 3, 5, 0, a, b, c, alpha=np.inf, beta=Fraction(1, 2))
    np.testing.assert_array_equal(c.numpy(), 7)
    blas.gemm(stream, 0, 5, 7, a, b, c).wait()
    np.testing.assert_array_equal(c.numpy(), 7)


def test_new_scalars_and_offsets_compile_nothing(engine, stream, rng):
    values = rng.integers(-9, 9, (3, 12, 12))
    a, b, c = memories(engine, *values)
    built = None
    for row, (alpha, beta) in enumerate([(2, 3), (1, 1), (-5, 7), (3, -0.25)]):
        blas.gemm(
            stream, 3, 12, 12, a, b, c, alpha=alpha, beta=beta, a_offset=12 * row, c_offset=36 * row
        )
        rows = slice(3 * row, 3 * row + 3)
        expected = alpha * values[0, row : row + 3] @ values[1] + beta * values[2, rows]
        np.testing.assert_array_equal(c.numpy()[rows], expected)
        built = built or engine.programs_built
    assert engine.programs_built == built


@pytest.mark.opencl
def test_arrays_with_strides_of_their_own_are_read_as_they_print(stream, rng):
    a, x = (rng.integers(-9, 9, dims).astype(np.float32) for dims in ((9, 8), 20))
    device_a, device_x = (cl_array.to_device(stream.queue, each) for each in (a, x))
    y = cl_array.to_device(stream.queue, np.zeros(4, np.float32))
    blas.gemv(stream, 4, 5, device_a.T[1:, 2:], device_x[1::2], y, a_offset=8, incx=2)
    np.testing.assert_array_equal(y.get(), a.T[2:6, 3:8] @ x[1::4])
    with pytest.raises(dnn.InvalidArguments, match=r"a is .* not evenly spaced"):
        blas.gemv(stream, 4, 5, device_a.T, device_x, y, lda=5)


@pytest.mark.opencl
def test_the_device_waits_for_pending_arrays_and_the_host_does_not(engine, stream):
    other = cl.CommandQueue(engine.context)
    x, threes, result = (cl_array.to_device(other, np.full(5, v, np.float32)) for v in (1, 3, 0))
    blas.dot(stream, 5, x, threes, result).wait()
    gate = cl.UserEvent(engine.context)
    opener = threading.Timer(20, gate.set_status, [COMPLETE])  # So that a fault fails, not hangs.
    opener.start()
    x.add_event(cl.enqueue_copy(other, x.data, threes.data, wait_for=[gate]))
    blas.dot(stream, 5, x, threes, result)
    opener.cancel()
    assert gate.command_execution_status != COMPLETE
    gate.set_status(COMPLETE)
    assert result.get()[0] == 45


def test_blocks_of_one_matrix_may_be_factors_and_product(engine, stream, rng):
    values = rng.integers(-9, 9, (8, 8))
    (whole,) = memories(engine, values)
    update = {"alpha": -1, "beta": 1, "a_offset": 24, "b_offset": 3}
    blas.gemm(stream, 5, 5, 3, whole, whole, whole, c_offset=27, **update)
    values[3:, 3:] -= values[3:, :3] @ values[:3, 3:]
    np.testing.assert_array_equal(whole.numpy(), values)
    with pytest.raises(dnn.InvalidArguments, match="c overlaps a"):
        blas.gemm(stream, 5, 5, 3, whole, whole, whole, c_offset=26, **update)


@pytest.mark.skipif(not ctypes.util.find_library("clblast"), reason="CLBlast is not installed")
@pytest.mark.opencl
def test_the_arguments_mean_what_they_mean_to_clblast(stream, rng):
    size, pointer = ctypes.c_size_t, ctypes.c_void_p
    a, x, y = (rng.integers(-9, 9, 99).astype(np.float32) for _ in range(3))
    a, x, ours, theirs = (cl_array.to_device(stream.queue, each) for each in (a, x, y, y))
    row_major, transpose = 101, 112
    status = ctypes.CDLL(ctypes.util.find_library("clblast")).CLBlastSgemv(
        row_major, transpose, size(5), size(7), ctypes.c_float(2),
        pointer(a.data.int_ptr), size(3), size(9), pointer(x.data.int_ptr), size(1), size(2),
        ctypes.c_float(3), pointer(theirs.data.int_ptr), size(4), size(3),
        ctypes.byref(pointer(stream.queue.int_ptr)), None,
    )  # fmt: skip
    assert status == 0
    blas.gemv(
        stream, 5, 7, a, x, ours, alpha=2, beta=3, trans_a=True,
        lda=9, incx=2, incy=3, a_offset=3, x_offset=1, y_offset=4,
    )  # fmt: skip
    np.testing.assert_array_equal(ours.get(), theirs.get())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"m": -1}, "m=-1 must be at least 0"),
        ({"n": 2.0}, "n=2.0 must be an integer"),
        ({"lda": 2}, "lda=2 is below the 4 columns"),
        ({"a_offset": 1}, "a has 12 elements, but needs 13 for 3 x 4 .* lda=4 at a_offset=1"),
        ({"incx": 2}, "x has 4 elements, but needs 7 for 4 elements with incx=2"),
        ({"incy": -1}, "incy=-1 must be at least 1"),
        ({"y_offset": -1}, "y_offset=-1 must be at least 0"),
        ({"trans_a": "N"}, "trans_a='N' must be True or False"),
        ({"trans_a": True}, "y has 3 elements, but needs 4"),
        ({"alpha": 1j}, "alpha=1j must be a real number"),
        ({"beta": "2"}, "beta='2' must be a real number"),
        ({"beta": 10**400}, "beta=10* must be a real number that a float can hold"),
        ({"x": np.ones(4)}, "x must be a dnnpy.Memory or a pyopencl array, not ndarray"),
        ({"x": MemoryDesc((4,), "s8")}, "x is s8, not one of f32"),
        ({"a": MemoryDesc((3, 4), "f32", "Ab2a")}, "a is .* no blocked layout"),
        ({"stream": None}, "stream must be a dnnpy.Stream"),
    ],
)
def test_bad_arguments_are_named(engine, stream, changes, message):
    a, x, y = memories(engine, np.ones((3, 4)), np.ones(4), np.ones(3))
    changes = {n: Memory(engine, v) if isinstance(v, MemoryDesc) else v for n, v in changes.items()}
    with pytest.raises(dnn.InvalidArguments, match=message):
        blas.gemv(**{"stream": stream, "m": 3, "n": 4, "a": a, "x": x, "y": y} | changes)


@pytest.mark.opencl
def test_junk_in_any_argument_raises_only_the_librarys_errors(engine, stream):
    vector = cl_array.to_device(stream.queue, np.ones(32, np.float32))
    junk = (
        None, -1, 2**62, 10**5000, -(10**5000), float("nan"), 1j, "a", b"1", [[1], [1, 2]], {},
        object(), np.arange(2), np.array(1), np.array(None), cl_array.Array, engine, vector[::2],
        vector[::-1], vector[:0], cl_array.to_device(stream.queue, np.ones(16, np.complex64)),
    )  # fmt: skip
    faults = []
    for call, sizes in ((blas.gemm, (4, 4, 4)), (blas.gemv, (4, 4)), (blas.dot, (4,))):
        signature = inspect.signature(call)
        good = signature.bind(stream, *sizes, *memories(engine, *np.ones((3, 4, 4)))).arguments
        for name, (index, value) in itertools.product(signature.parameters, enumerate(junk)):
            try:
                call(**good | {name: value})
            except dnn.Error:
                pass
            except Exception as error:
                faults.append((call.__name__, name, index, error))
    assert not faults


@pytest.mark.parametrize("kind", ["matmul", "fc", "reorder", "softmax"])
def test_the_scale_of_a_sum_may_come_with_the_call(engine, stream, rng, kind):
    a, b, old = rng.integers(-4, 4, (3, 9, 9))
    desc, attr = MemoryDesc((9, 9), "f32"), dnn.Attr(post_ops=[dnn.post_ops.Sum(dnn.RUNTIME, 3)])
    pd, result = {
        "matmul": (dnn.MatmulDesc(engine, desc, desc, desc, attr=attr), a @ b),
        "fc": (dnn.FullyConnectedDesc(engine, desc, desc, desc, attr=attr), a @ b.T),
        "reorder": (dnn.ReorderDesc(engine, desc, desc, attr), a),
        "softmax": (dnn.SoftmaxDesc(engine, desc, desc, 0, attr), np.exp(a) / np.exp(a).sum(0)),
    }[kind]
    for scale in (0.5, -3):
        given = dict(zip(("src", "weights", "dst"), memories(engine, a, b, old), strict=True))
        args = {name: memory for name, memory in given.items() if name in pd.args}
        pd.create().execute(stream, post_op_0_scale=scale, **args)
        np.testing.assert_allclose(given["dst"].numpy(), result + scale * (old - 3), 1e-6, 1e-6)


@pytest.mark.opencl
def test_an_operand_of_another_context_is_named(engine, stream):
    (ours,), (theirs,) = memories(engine, [1, 2]), memories(dnn.Engine(), [1, 2])
    with pytest.raises(dnn.InvalidArguments, match="y belongs to another engine's context"):
        blas.dot(stream, 1, ours, theirs, ours, result_offset=1)
