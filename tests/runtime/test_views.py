"""Reads and writes of views: they touch the view's own elements, and no others."""

import threading
import tracemalloc

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from runtime_harness import matmul_desc, product_of_ones

import dnnpy as dnn
from dnnpy import Memory, MemoryDesc


@st.composite
def parts(draw):
    """A tensor, and the start and step on each axis of a part of it."""
    dims = draw(st.lists(st.integers(1, 9), min_size=1, max_size=4))
    order = draw(st.permutations(range(len(dims))))
    whole = MemoryDesc(
        dims, draw(st.sampled_from(["u4", "u8", "f32"])), "".join("abcd"[a] for a in order)
    )
    starts = [draw(st.integers(0, dim - 1)) for dim in dims]
    ends = [draw(st.integers(start + 1, dim)) for start, dim in zip(starts, dims, strict=True)]
    return whole, tuple(map(slice, starts, ends, [draw(st.integers(1, 3)) for _ in dims]))


@given(part=parts(), blocking=st.booleans())
@example(part=(MemoryDesc((3, 4), "f32"), (slice(0, 3, 1), slice(2, 4, 1))), blocking=True)
@example(part=(MemoryDesc((4,), "u8"), (slice(0, 4, 3),)), blocking=False)
def test_a_view_reads_and_writes_what_numpys_does(stream, part, blocking):
    (desc, slices), rng = part, np.random.default_rng(0)
    expected = rng.integers(0, 16, desc.dims)
    whole = Memory.from_numpy(stream.engine, expected, desc)
    corner = whole.submemory([1] * len(slices), [each.start for each in slices])
    strides = [stride * each.step for stride, each in zip(desc.strides, slices, strict=True)]
    view = corner.view(MemoryDesc(expected[slices].shape, desc.dtype, strides=strides))
    np.testing.assert_array_equal(view.numpy().astype(int), expected[slices])
    expected[slices] = rng.integers(0, 16, view.desc.dims)
    view.write(stream, expected[slices], blocking=blocking)
    np.testing.assert_array_equal(whole.numpy().astype(int), expected)


@pytest.mark.parametrize("dtype", ["u4", "f16"])
@pytest.mark.parametrize(("first", "count"), [(0, 3), (8, 5), (8, 8), (16, 4), (0, 16)])
def test_a_part_of_a_blocked_tensor(stream, rng, dtype, first, count):
    expected = rng.integers(0, 16, (3, 20, 5))
    whole = Memory.from_numpy(stream.engine, expected, MemoryDesc(expected.shape, dtype, "aBc8b"))
    part, at = whole.submemory((2, count, 3), (1, first, 1)), np.s_[1:, first : first + count, 1:4]
    np.testing.assert_array_equal(part.numpy().astype(int), expected[at])
    expected[at] = rng.integers(0, 16, part.desc.dims)
    part.write(stream, expected[at])
    np.testing.assert_array_equal(whole.numpy().astype(int), expected)


def test_a_write_loses_no_update_to_its_neighbours(engine):
    whole = Memory.from_numpy(engine, np.zeros((64, 4096), np.float32))
    left, right = (whole.submemory((64, 2048), (0, start)) for start in (0, 2048))
    add_one = dnn.EltwiseDesc(engine, "linear", right.desc, right.desc, alpha=1, beta=1).create()
    done, writes = threading.Event(), []

    def write_left():
        stream = dnn.Stream(engine)
        while not (done.is_set() and writes):
            writes.append(left.write(stream, np.full((64, 2048), 7, np.float32)))

    writer, stream = threading.Thread(target=write_left), dnn.Stream(engine)
    writer.start()
    for _ in range(500):
        add_one.execute(stream, src=right, dst=right).wait()
    done.set()
    writer.join()
    assert (right.numpy() == 500).all() and (left.numpy() == 7).all()


@pytest.mark.parametrize("dtype", ["f16", "u4"])
def test_one_token_of_a_large_cache_moves_only_its_own_bytes(stream, rng, dtype):
    cache = Memory(stream.engine, MemoryDesc((8, 65536, 128), dtype))
    token, values = cache.submemory((8, 1, 128), (0, 40000, 0)), rng.integers(0, 16, (8, 1, 128))
    tracemalloc.start()
    token.write(stream, values)
    result = token.numpy()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(result.astype(int), values)
    assert peak < 2**18


@pytest.mark.parametrize("size", [8, 2**20])
def test_a_write_that_does_not_block_has_taken_its_values(stream, size):
    memories = [Memory(stream.engine, MemoryDesc((size,), "s32")) for _ in range(4)]
    values = np.zeros(size, np.int32)
    for memory in memories:
        values += 1
        memory.write(stream, values, blocking=False)
    assert [set(memory.numpy().tolist()) for memory in memories] == [{1}, {2}, {3}, {4}]


@pytest.mark.opencl
def test_such_a_write_returns_while_the_stream_is_held_up(engine):
    stream, memory = dnn.Stream(engine), Memory.from_numpy(engine, np.zeros(4, np.int32))
    gate = cl.UserEvent(engine.context)
    cl.enqueue_barrier(stream.queue, wait_for=[gate])
    timer = threading.Timer(20, gate.set_status, [cl.command_execution_status.COMPLETE])
    timer.start()
    for value in (1, 2):
        memory.write(stream, np.full(4, value, np.int32), blocking=False)
    assert gate.command_execution_status != cl.command_execution_status.COMPLETE
    timer.cancel()
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert memory.numpy().tolist() == [2] * 4


def test_a_view_of_a_part_starts_at_that_part(engine):
    row = Memory.from_numpy(engine, np.arange(8, dtype="f").reshape(2, 4)).submemory((1, 4), (1, 0))
    assert row.view(MemoryDesc((4,), "f32")).numpy().tolist() == [4, 5, 6, 7]
    assert row.view(MemoryDesc((2,), "f32"), 4).numpy().tolist() == [5, 6]
    assert row.view(MemoryDesc((4,), "u8")).numpy().view("f").tolist() == [4]
    assert row.view(row.desc.reshape((2, 2))).numpy().tolist() == [[4, 5], [6, 7]]
    assert row.view(row.desc.submemory((1, 1), (0, 3))).numpy().tolist() == [[7]]
    with pytest.raises(dnn.InvalidArguments, match="needs 36"):
        row.view(MemoryDesc((5,), "f32"))


def test_a_view_of_a_part_that_starts_inside_a_byte(engine):
    odd = Memory.from_numpy(engine, np.arange(8), MemoryDesc((8,), "u4")).submemory((4,), (3,))
    assert odd.view(MemoryDesc((2, 2), "u4")).numpy().astype(int).tolist() == [[3, 4], [5, 6]]
    with pytest.raises(dnn.InvalidArguments, match="starts inside a byte"):
        odd.view(MemoryDesc((2,), "u8"))


@pytest.mark.parametrize("dtype", ["f32", "bf16", "s4"])
def test_numpy_takes_a_memory_for_its_values(engine, dtype):
    memory = Memory.from_numpy(engine, [[1, -2], [3, 4]], MemoryDesc((2, 2), dtype, "ba"))
    assert np.asarray(memory).dtype == dnn.DType(dtype).numpy
    assert np.asarray(memory, np.float32).tolist() == [[1, -2], [3, 4]]
    assert Memory.from_numpy(engine, memory).numpy().tolist() == [[1, -2], [3, 4]]


@pytest.mark.opencl
def test_arrays_of_one_context_share_an_engine_and_its_programs(engine):
    context = cl.Context([engine.device])
    queue = cl.CommandQueue(context)
    for _ in range(3):
        own = Memory.from_array(pyopencl.array.zeros(queue, 4, np.float32)).engine
        built = own.programs_built
        assert product_of_ones(matmul_desc(own, impl="ref")) == {5}
        del own
    assert built == 1
