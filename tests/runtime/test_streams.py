"""The order of work: events, the handles of bound calls, and reads from the host."""

import gc
import threading

import numpy as np
import pyopencl as cl
import pytest

import dnnpy as dnn

pytestmark = pytest.mark.opencl
COMPLETE = cl.command_execution_status.COMPLETE


def make_stream(engine, kind):
    if kind == "in order":
        return dnn.Stream(engine)
    out_of_order = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    if not engine.device.queue_properties & out_of_order:
        pytest.skip("the device has no out-of-order queues")
    return dnn.Stream.from_queue(engine, cl.CommandQueue(engine.context, None, out_of_order))


def copier(engine, dtype):
    """A 4-bit dst takes two launches, with a scratchpad between them."""
    descs = dnn.MemoryDesc((4, 6), "f32"), dnn.MemoryDesc((6, 6), "f32")
    primitive = dnn.MatmulDesc(engine, *descs, dnn.MemoryDesc((4, 6), dtype), impl="ref").create()
    identity = dnn.Memory.from_numpy(engine, np.eye(6), descs[1])

    def call(how, stream, wait_for=None, **args):
        if how == "bound":
            return primitive.bind(weights=identity, **args)(stream, wait_for=wait_for)
        return primitive.execute(stream, wait_for=wait_for, weights=identity, **args)

    return call


def filled(engine, value, dtype="f32"):
    return dnn.Memory.from_numpy(engine, np.full((4, 6), value), dnn.MemoryDesc((4, 6), dtype))


def late_event(engine):
    event = cl.UserEvent(engine.context)
    threading.Timer(0.1, event.set_status, [COMPLETE]).start()
    return event


def hold_up(stream):
    gate = late_event(stream.engine)
    cl.enqueue_barrier(stream.queue, wait_for=[gate])
    return gate


@pytest.mark.parametrize("kind", ["in order", "out of order"])
@pytest.mark.parametrize("dtype", ["f32", "u4"])
@pytest.mark.parametrize("how", ["bound", "execute"])
class TestOrder:
    def test_numpy_waits_for_the_writer(self, engine, how, dtype, kind):
        copy, stream = copier(engine, dtype), make_stream(engine, kind)
        src, dst = filled(engine, 3), filled(engine, 0, dtype)
        copy(how, stream, src=filled(engine, 1), dst=dst).wait()
        assert (dst.numpy() == 1).all()
        hold_up(stream)
        copy(how, stream, src=src, dst=dst)
        del stream
        assert (dst.numpy() == 3).all()

    def test_wait_blocks_until_the_work_is_done(self, engine, how, dtype, kind):
        copy, stream = copier(engine, dtype), make_stream(engine, kind)
        src, dst = filled(engine, 3), filled(engine, 0, dtype)
        gate = late_event(engine)
        copy(how, stream, [gate], src=src, dst=dst).wait()
        assert gate.command_execution_status == COMPLETE
        assert (dst.numpy() == 3).all()

    def test_another_stream_can_wait_for_the_result(self, engine, how, dtype, kind):
        produce, consume = copier(engine, "f32"), copier(engine, dtype)
        first, second = make_stream(engine, kind), make_stream(engine, kind)
        src, middle, dst = filled(engine, 3), filled(engine, 0), filled(engine, 0, dtype)
        hold_up(first)
        done = produce(how, first, src=src, dst=middle)
        consume(how, second, [done], src=middle, dst=dst)
        assert (dst.numpy() == 3).all()


def test_a_bound_call_makes_no_event_until_asked(engine, stream, monkeypatch):
    copy, dst = copier(engine, "u4"), filled(engine, 0, "u4")
    monkeypatch.delattr(cl, "enqueue_nd_range_kernel")
    done = copy("bound", stream, src=filled(engine, 5), dst=dst)
    assert isinstance(done, dnn.Pending)
    raw = np.zeros(12, np.uint8)
    cl.enqueue_copy(cl.CommandQueue(engine.context), raw, dst.buffer, wait_for=[done.event()])
    assert (raw == 0x55).all()


def test_numpy_waits_for_writers_on_every_stream(engine):
    copy, whole = copier(engine, "f32"), dnn.Memory.from_numpy(engine, np.zeros((8, 6), "f"))
    slow, fast = dnn.Stream(engine), dnn.Stream(engine)
    ones, twos = filled(engine, 1), filled(engine, 2)
    hold_up(slow)
    copy("bound", slow, src=ones, dst=whole.submemory((4, 6), (0, 0)))
    copy("bound", fast, src=twos, dst=whole.submemory((4, 6), (4, 0)))
    np.testing.assert_array_equal(whole.numpy()[:, 0], [1, 1, 1, 1, 2, 2, 2, 2])


@pytest.mark.parametrize("how", ["bound", "execute"])
def test_a_wrong_stream_or_wait_list_is_named(engine, stream, how):
    copy, args = copier(engine, "f32"), {"src": filled(engine, 1), "dst": filled(engine, 0)}
    for wrong in (stream.queue, None, []):
        with pytest.raises(dnn.InvalidArguments, match=r"stream must be a dnnpy\.Stream"):
            copy(how, wrong, **args)
    for wrong in (cl.enqueue_marker(stream.queue), [None], 3):
        with pytest.raises(dnn.InvalidArguments, match="wait_for"):
            copy(how, stream, wrong, **args)


@pytest.mark.parametrize("how", ["bound", "execute"])
def test_a_call_with_no_rows_does_not_hide_an_earlier_write(engine, how):
    stream, rows = make_stream(engine, "out of order"), dnn.MemoryDesc((dnn.RUNTIME, 6), "f32")
    primitive = dnn.EltwiseDesc(engine, "abs", rows).create()
    src, dst, done = filled(engine, 3), filled(engine, 0), cl.UserEvent(engine.context)
    done.set_status(COMPLETE)
    primitive.execute(stream, [late_event(engine)], src=src, dst=dst)
    none = {name: m.submemory((0, 6), (0, 0)) for name, m in (("src", src), ("dst", dst))}
    if how == "bound":
        primitive.bind(**none)(stream, [done])
    else:
        primitive.execute(stream, [done], **none)
    assert (dst.numpy() == 3).all()


def test_intels_cpu_runtime_never_gets_to_destroy_an_out_of_order_queue(engine):
    if engine.kind != "cpu" or "Intel" not in engine.device.platform.name:
        pytest.skip("only that runtime deadlocks then")
    queue = make_stream(engine, "out of order").queue
    gc.collect()
    assert queue.reference_count > cl.CommandQueue(engine.context).reference_count
