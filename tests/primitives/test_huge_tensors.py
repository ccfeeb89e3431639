"""Tensors past 2^32 elements, on every kernel. They need a GPU with 32 GiB of memory.

Rows repeat with a prime period, so an offset that wraps lands on other values. numpy judges the
first period, and a kernel of the test's own compares every later byte with it.
"""

import os
from functools import partial

import numpy as np
import pyopencl as cl
import pytest

import dnnpy as dnn
from dnnpy import MemoryDesc
from dnnpy._runtime.programs import ProgramText

BITS = int(os.environ.get("HUGE_BITS", "32"))  # 20 tries these tests out on any device.
ELEMENTS = 2**BITS + 2 ** (BITS - 8)
PERIOD = 251
PERIODIC = """
typedef struct { ulong period, size; } Sizes;
#define EACH(i) for (ulong i = get_global_id(0); i < s.size; i += get_global_size(0))
kernel void repeat(global uchar* x, Sizes s) {
    EACH(i) if (i >= s.period) x[i] = x[i % s.period];
}
kernel void compare(global uchar* x, global ulong* fault, Sizes s) {
    EACH(i) if (x[i] != x[i % s.period]) *fault = i;
}
"""


class Tensors:
    """Row-major memories that repeat along their first axis."""

    def __init__(self, stream):
        self.engine, self.stream = stream.engine, stream
        program = self.engine._backend.compile(ProgramText(PERIODIC))
        self._repeat, self._compare = program.function("repeat"), program.function("compare")

    def repeating(self, desc, first_rows):
        memory = dnn.Memory(self.engine, desc)
        self._first_period(memory).write(self.stream, first_rows)
        self._launch(self._repeat, memory)
        return memory

    def poisoned(self, desc):
        memory = dnn.Memory(self.engine, desc)
        memory.view(MemoryDesc((1,), "u8")).write(self.stream, [255])
        self._launch(self._repeat, memory, period=1)
        return memory

    def first_rows(self, memory):
        """Once all later rows are known to repeat them."""
        fault = dnn.Memory.from_numpy(self.engine, np.zeros(1, np.int64))
        self._launch(self._compare, memory, fault)
        assert not fault.numpy(), f"byte {fault.numpy()[0]} of {memory} is wrong"
        return self._first_period(memory).numpy().astype(np.float64)

    def check(self, describe, expected, rtol=0, **inputs):
        """Runs each kernel of `describe(impl=...)`, with `inputs` in the layouts that it wants."""
        for impl in describe().impls:
            try:
                result = self._run(describe(impl=impl), inputs)
                np.testing.assert_allclose(result, expected, rtol)
            except Exception as error:
                error.add_note(f"kernel: {impl}")
                raise

    def _run(self, pd, inputs):
        args = {"dst": self.poisoned(pd.args["dst"]), **inputs}
        for name, desc in pd.args.items():
            if args[name].desc != desc:
                args[name] = dnn.reorder(self.stream, args[name], desc)
        pd.create().execute(self.stream, **args).wait()
        return self.first_rows(args["dst"])

    def _first_period(self, memory):
        rows, *rest = memory.desc.dims
        return memory.view(MemoryDesc((min(rows, PERIOD), *rest), memory.desc.dtype))

    def _launch(self, kernel, memory, *more, period=None):
        sizes = period or self._first_period(memory).desc.nbytes, memory.desc.nbytes
        handles = [each._placement.buffer.handle for each in (memory, *more)]
        grid = (self.engine.device.max_compute_units * 2048,), (128,)
        launch = kernel.with_grid(*grid, len(handles), 2), handles, np.uint64(sizes).tobytes()
        self.stream._queue.run([launch], None, ())
        self.stream.wait()


@pytest.fixture
def tensors(engine, tmp_path_factory):
    """Parallel workers take turns, and each test's scratchpad goes with its stream."""
    device = engine.device
    if BITS > 28 and not (device.type & cl.device_type.GPU and device.global_mem_size >= 2**35):
        pytest.skip("it needs a GPU with 32 GiB")
    fcntl = pytest.importorskip("fcntl")
    with open(tmp_path_factory.getbasetemp().parent / "huge-tensors.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield Tensors(dnn.Stream(engine))


def small_integers(rng, *dims):
    """Their sums are exact in any order."""
    return rng.integers(-2, 3, dims).astype(np.float64)


def test_many_rows(engine, tensors, rng):
    rows, square = MemoryDesc((ELEMENTS // 64 + 3, 64), "f16"), MemoryDesc((64, 64), "f16")
    src, weights = small_integers(rng, PERIOD, 64), small_integers(rng, 64, 64)
    tensors.check(
        partial(dnn.MatmulDesc, engine, rows, square, rows),
        src @ weights,
        src=tensors.repeating(rows, src),
        weights=dnn.Memory.from_numpy(engine, weights, square),
    )


def test_many_batches(engine, tensors, rng):
    desc = MemoryDesc((ELEMENTS // 4096 + 3, 64, 64), "f16")
    values = small_integers(rng, PERIOD, 64, 64)
    operand = tensors.repeating(desc, values)
    tensors.check(
        partial(dnn.MatmulDesc, engine, desc, desc, desc),
        values @ values,
        src=operand,
        weights=operand,
    )


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize(("dtype", "tag"), [("f16", "ab"), ("s4", "any")])
def test_large_weights(engine, tensors, rng, dtype, tag, m):
    k = 2 ** (BITS // 2) * (2 if dtype == "s4" else 1)
    n = 2 ** (BITS // 2) + 256
    src, weights = small_integers(rng, m, k), small_integers(rng, PERIOD, n)
    expected = np.pad(src, [(0, 0), (0, -k % PERIOD)]).reshape(m, -1, PERIOD).sum(1) @ weights
    descs = MemoryDesc((m, k), "f16"), MemoryDesc((k, n), dtype, tag), MemoryDesc((m, n), "f32")
    tensors.check(
        partial(dnn.MatmulDesc, engine, *descs),
        expected,
        src=dnn.Memory.from_numpy(engine, src, descs[0]),
        weights=tensors.repeating(MemoryDesc((k, n), dtype), weights),
    )


def test_one_extent_past_32_bits(engine, tensors, rng):
    column, one = MemoryDesc((ELEMENTS + 3, 1), "s8"), MemoryDesc((1, 1), "s8")
    src = rng.integers(-40, 40, (PERIOD, 1))
    tensors.check(
        partial(dnn.MatmulDesc, engine, column, one, column),
        src * 3,
        src=tensors.repeating(column, src),
        weights=dnn.Memory.from_numpy(engine, [[3]], one),
    )


@pytest.mark.parametrize(("dtype", "tag"), [("f16", "ab"), ("s8", "ba"), ("s8", "aB16b")])
def test_reorder_there_and_back(engine, tensors, rng, dtype, tag):
    plain = MemoryDesc((ELEMENTS // 1000, 1000), "s8")
    other, values = MemoryDesc(plain.dims, dtype, tag), rng.integers(-128, 128, (PERIOD, 1000))
    middle = dnn.reorder(tensors.stream, tensors.repeating(plain, values), other)
    last = plain.dims[0] - 1
    assert middle.submemory((1, 1), (last, 992)).numpy() == values[last % PERIOD, 992]
    tensors.check(partial(dnn.ReorderDesc, engine, other, plain), values, src=middle)


@pytest.mark.parametrize("axis", [0, 1])
def test_concat(engine, tensors, rng, axis):
    rows = ELEMENTS // 1000 // PERIOD * PERIOD + PERIOD
    first = rng.integers(0, 255, (PERIOD, 1000))
    second = rng.integers(0, 255, (PERIOD, 13)) if axis else first
    descs = [MemoryDesc((rows, 1000), "u8"), MemoryDesc((rows, 13) if axis else first.shape, "u8")]
    tensors.check(
        partial(dnn.ConcatDesc, engine, descs, axis),
        np.hstack([first, second]) if axis else first,
        src_0=tensors.repeating(descs[0], first),
        src_1=tensors.repeating(descs[1], second),
    )


def test_layers(engine, tensors, rng):
    desc, x = MemoryDesc((ELEMENTS // 1000, 1000), "f16"), small_integers(rng, PERIOD, 1000)
    src = tensors.repeating(desc, x)
    for kind, options, expected in (
        (dnn.EltwiseDesc, {"alg": "abs"}, np.abs(x)),
        (dnn.SoftmaxDesc, {"axis": 1}, np.exp(x) / np.exp(x).sum(1, keepdims=True)),
        (dnn.RmsNormDesc, {}, x / np.sqrt((x * x).mean(1, keepdims=True))),
    ):
        describe = partial(kind, engine, src=desc, dst=desc, **options)
        tensors.check(describe, expected, 1e-3, src=src)


def test_binary_and_rope(engine, tensors, rng):
    desc, x = MemoryDesc((ELEMENTS // 256, 4, 64), "f16"), small_integers(rng, PERIOD, 4, 64)
    src = tensors.repeating(desc, x)
    tensors.check(partial(dnn.BinaryDesc, engine, "mul", *[desc] * 3), x * x, src_0=src, src_1=src)
    cos, sin = (dnn.Memory.from_numpy(engine, np.full((4, 32), v, np.float32)) for v in (0, 1))
    tensors.check(
        partial(dnn.RopeDesc, engine, desc, cos.desc, sin.desc),
        np.concatenate([-x[..., 32:], x[..., :32]], axis=-1),
        src=src,
        cos=cos,
        sin=sin,
        position=dnn.Memory.from_numpy(engine, np.zeros((1, 1, 1), np.int32)),
    )


@pytest.mark.parametrize(("kind", "shift"), [(dnn.GatherDesc, -1), (dnn.ScatterDesc, 1)])
def test_gather_and_scatter(engine, tensors, rng, kind, shift):
    rows = ELEMENTS // 1000 // PERIOD * PERIOD + PERIOD
    desc, values = MemoryDesc((rows, 1000), "u8"), rng.integers(0, 255, (PERIOD, 1000))
    indices = dnn.Memory.from_numpy(engine, np.arange(1, rows + 1, dtype=np.int32) % rows)
    tensors.check(
        partial(kind, engine, desc, indices.desc, desc),
        np.roll(values, shift, axis=0),
        src=tensors.repeating(desc, values),
        indices=indices,
    )


def test_host_copies(engine, tensors, rng):
    values = rng.integers(0, 256, (PERIOD, 4096), np.uint8)
    whole = np.tile(values, (ELEMENTS // values.size + 1, 1))
    memory = dnn.Memory.from_numpy(engine, whole)
    np.testing.assert_array_equal(tensors.first_rows(memory), values)
    last = memory.submemory((1, 4096), (len(whole) - 1, 0))
    whole[-1] = values[7]
    last.write(tensors.stream, values[7])
    assert np.array_equal(memory.numpy().view(np.uint64), whole.view(np.uint64))
