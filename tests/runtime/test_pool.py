import numpy as np
import pytest
from harness import raw_bytes

import dnnpy as dnn
from dnnpy import MemoryDesc


def test_a_steady_loop_reuses_its_buffers(engine, stream):
    pool, desc = dnn.MemoryPool(stream), MemoryDesc((1000,), "f32")
    add_one = dnn.EltwiseDesc(engine, "linear", desc, alpha=1, beta=1).create()
    x = dnn.Memory.from_numpy(engine, np.arange(1000), desc)
    sizes = []
    for _ in range(50):
        y = pool.memory(desc)
        add_one.execute(stream, src=x, dst=y)
        x = y
        sizes.append(pool.nbytes)
    np.testing.assert_array_equal(x.numpy(), np.arange(1000) + 50)
    assert set(sizes[1:]) == {2 * sizes[0]}
    del x, y
    pool.release()
    assert pool.nbytes == 0


ROWS = {
    "falling": range(4096, 0, -1),
    "rising": range(1, 4097),
    "random": np.random.default_rng(0).integers(1, 4097, 2000),
}


@pytest.mark.parametrize("order", ROWS)
def test_one_temporary_at_a_time_holds_under_four_times_the_largest(stream, order):
    pool, peak = dnn.Pool(stream), 0
    for rows in ROWS[order]:
        peak = max(peak, pool.memory(MemoryDesc((rows, 256), "f32")).desc.nbytes)
        assert pool.nbytes < 4 * peak


def test_mixed_lifetimes_hold_under_four_times_the_peak_and_share_no_buffer(stream, rng):
    pool, live, peak = dnn.MemoryPool(stream), [], 0
    for _ in range(3000):
        live.append(pool.memory(MemoryDesc((int(2 ** rng.uniform(8, 20)),), "u8")))
        peak = max(peak, sum(memory.desc.nbytes for memory in live))
        assert pool.nbytes < 4 * peak
        assert len({memory._placement.storage for memory in live}) == len(live)
        live = [memory for memory in live if rng.random() < 0.8]


def test_small_memories_that_stay_do_not_tie_up_large_buffers(stream):
    pool, kept = dnn.MemoryPool(stream), []
    for _ in range(20):
        pool.memory(MemoryDesc((2**20,), "u8"))
        kept.append(pool.memory(MemoryDesc((256,), "u8")))
    assert pool.nbytes < 2**21


def test_the_old_name_is_the_same_class():
    assert dnn.Pool is dnn.MemoryPool


def test_a_view_keeps_its_buffer_out_of_the_pool(stream):
    pool, desc = dnn.MemoryPool(stream), MemoryDesc((8,), "s32")
    view = pool.memory(desc).submemory((4,), (2,))
    assert pool.memory(desc)._placement.storage is not view._placement.storage


@pytest.mark.opencl
def test_so_does_the_callers_hold_on_the_buffer(stream):
    pool, desc = dnn.MemoryPool(stream), MemoryDesc((8,), "s32")
    buffer = pool.memory(desc).buffer
    assert pool.memory(desc).buffer.int_ptr != buffer.int_ptr
    del buffer
    pool.release()
    assert pool.nbytes == 0


def test_memories_lie_apart_in_one_buffer(stream, rng):
    descs = [MemoryDesc((3, 5), "u4"), MemoryDesc((0,), "f32"), MemoryDesc((300,), "f16")]
    descs.append(MemoryDesc((9, 40), "f32").submemory((2, 40), (7, 0)))
    memories = dnn.MemoryPool(stream).memories(*descs, descs[0])
    values = [rng.integers(0, 16, memory.desc.dims) for memory in memories]
    for memory, value in zip(memories, values, strict=True):
        memory.write(stream, value)
    stream.wait()
    for memory, value in zip(memories, values, strict=True):
        assert memory._placement.buffer is memories[0]._placement.buffer
        assert memory.offset % 16 == 0
        np.testing.assert_array_equal(memory.numpy().astype(int), value)


def test_reused_padding_is_zero(stream):
    pool = dnn.MemoryPool(stream)
    pool.memory(MemoryDesc((16,), "f32")).write(stream, np.ones(16))
    size = pool.nbytes
    raw = raw_bytes(pool.memory(MemoryDesc((3,), "f32", "A16a")), "f32")
    assert pool.nbytes == size
    assert not raw[3:].any()


def test_bad_requests(stream):
    pool = dnn.MemoryPool(stream)
    with pytest.raises(dnn.InvalidArguments, match="RUNTIME"):
        pool.memory(MemoryDesc((dnn.RUNTIME,), "f32"))
    with pytest.raises(dnn.DeviceError, match=str(2**50)):
        pool.memory(MemoryDesc((2**50,), "u8"))
