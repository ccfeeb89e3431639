"""Threads, dropped objects, failed builds and a full device."""

import gc
import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import attrs
import numpy as np
import pyopencl as cl
import pytest
from runtime_harness import arguments, filled, matmul_desc, product_of_ones

import dnnpy as dnn
from dnnpy._runtime.opencl.devices import new_context
from dnnpy._runtime.programs import ProgramText
from dnnpy.primitives.gemm import GEMM

COMPLETE = cl.command_execution_status.COMPLETE


@pytest.fixture
def eager_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def in_threads(work, count=8):
    barrier = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda t: (barrier.wait(), work(t))[1], range(count)))


def hold_up(stream, seconds=0.2):
    gate = cl.UserEvent(stream.engine.context)
    cl.enqueue_barrier(stream.queue, wait_for=[gate])
    threading.Timer(seconds, gate.set_status, [COMPLETE]).start()
    return gate


@pytest.mark.parametrize("shares_stream", [False, True])
@pytest.mark.parametrize(
    "problem", [{}, {"k": 2, "n": 4, "dst": "u4"}, {"m": 1, "k": 8192, "n": 16}]
)
def test_threads_share_a_primitive(engine, stream, eager_threads, problem, shares_stream):
    """The 4-bit dst goes through the library's scratchpad, and so may the long K."""
    pd = matmul_desc(engine, **problem)
    primitive, k = pd.create(), pd.args["src"].dims[1]

    def work(t):
        own = stream if shares_stream else dnn.Stream(engine)
        calls = [arguments(pd, src=t) for _ in range(20)]
        for args in calls[::2]:
            primitive.execute(own, **args)
        for args in calls[1::2]:
            primitive.bind(**args)(own)
        return {float(value) for args in calls for value in args["dst"].numpy().flat}

    assert in_threads(work) == [{k * t} for t in range(8)]


def test_threads_that_create_at_once_build_once(eager_threads):
    engine = dnn.Engine()
    assert in_threads(lambda t: product_of_ones(matmul_desc(engine, impl="ref"))) == [{5}] * 8
    assert engine.programs_built == 1


@pytest.mark.opencl
def test_the_event_covers_every_launch(engine, stream):
    for impl in matmul_desc(engine, 1, 8192, 16).impls:
        pd = matmul_desc(engine, 1, 8192, 16, impl=impl)
        primitive, args, result = pd.create(), arguments(pd), np.zeros(16, np.float32)
        hold_up(stream, 0.02)
        primitive.execute(stream, **args).wait()
        cl.enqueue_copy(cl.CommandQueue(engine.context), result, args["dst"].buffer)
        assert (result == 8192).all(), impl


@pytest.mark.parametrize("how", ["execute", "bind"])
@pytest.mark.opencl
def test_everything_but_the_result_may_be_dropped_in_flight(how):
    engine = dnn.Engine()
    stream, pd = dnn.Stream(engine), matmul_desc(engine, k=2, n=4, dst="u4")
    primitive, args = dnn.Primitive(pd), arguments(pd, src=3)
    hold_up(stream)
    primitive.execute(stream, **args) if how == "execute" else primitive.bind(**args)(stream)
    dst, dropped = args["dst"], weakref.ref(primitive)
    args["src"].buffer.release()
    del stream, pd, primitive, args
    gc.collect()
    litter = [filled(engine, dnn.MemoryDesc((8,), "f32"), np.nan) for _ in range(20)]
    assert dropped() is None
    assert (dst.numpy() == 6).all(), litter


@pytest.mark.parametrize("how", ["execute", "bind"])
@pytest.mark.opencl
def test_a_borrowed_host_array_outlives_the_call_that_reads_it(engine, how):
    pd, stream, host = matmul_desc(engine), dnn.Stream(engine), np.full((4, 5), 2, np.float32)
    primitive, args = pd.create(), arguments(pd)
    buffer = cl.Buffer(engine.context, cl.mem_flags.USE_HOST_PTR, hostbuf=host)
    args["src"] = dnn.Memory.from_buffer(engine, pd.args["src"], buffer)
    gate, status_when_freed = hold_up(stream), []
    weakref.finalize(host, lambda: status_when_freed.append(gate.command_execution_status))
    primitive.execute(stream, **args) if how == "execute" else primitive.bind(**args)(stream)
    del host, buffer, args["src"]
    assert status_when_freed == [COMPLETE]
    assert (args["dst"].numpy() == 10).all()


def test_a_bound_call_survives_the_growth_of_its_streams_scratchpad(engine):
    stream, small = dnn.Stream(engine), matmul_desc(engine, k=2, n=4, dst="u4")
    args = arguments(small)
    bound = small.create().bind(**args)
    bound(stream)
    assert product_of_ones(matmul_desc(engine, 999, 2, 4, dst="u4"), stream=stream) == {2}
    args["src"].write(stream, np.full((4, 2), 7))
    bound(stream)
    assert (args["dst"].numpy() == 14).all()


def test_an_engine_and_short_lived_streams_are_freed():
    engine = dnn.Engine()
    pd = matmul_desc(engine)
    primitive, args = pd.create(), arguments(pd)
    bound = primitive.bind(**args)
    for _ in range(40):
        primitive.execute(dnn.Stream(engine), **args).wait()
        bound(dnn.Stream(engine)).wait()
    assert len(args["dst"]._placement.storage.writes) < 20
    dropped = weakref.ref(engine)
    del engine, pd, primitive, args, bound
    gc.collect()
    assert dropped() is None


def break_kernel(monkeypatch, name, source):
    kernel = next(kernel for kernel in GEMM if kernel.name == name)
    launches = type(kernel).launches

    def broken(self, problem, facts):
        return [
            attrs.evolve(launch, text=attrs.evolve(launch.text, source=source))
            if self is kernel
            else launch
            for launch in launches(self, problem, facts)
        ]

    monkeypatch.setattr(type(kernel), "launches", broken)


@pytest.mark.parametrize("source", ["this is not C", "kernel void other(global int* x) {}"])
def test_a_kernel_that_fails_to_build_gives_way_with_a_warning(monkeypatch, caplog, source):
    pd = matmul_desc(dnn.Engine(), 8, 256, 16)
    break_kernel(monkeypatch, pd.impl, source)
    assert product_of_ones(pd) == {256}
    assert pd.create().impl == pd.impls[1]
    (record,) = caplog.records
    assert record.levelname == "WARNING" and f"{pd.impl} failed to build" in record.message


def test_when_the_last_kernel_fails_to_build_the_error_has_the_log(monkeypatch):
    pd = matmul_desc(dnn.Engine(), impl="ref")
    with monkeypatch.context() as patch, pytest.raises(dnn.DeviceError, match="planted fault"):
        break_kernel(patch, pd.impl, "#error planted fault\n")
        pd.create()
    assert product_of_ones(pd) == {5}


def test_a_pocl_that_does_not_know_the_cpu_gets_advice(monkeypatch):
    pd = matmul_desc(dnn.Engine(), impl="ref")
    break_kernel(monkeypatch, pd.impl, "#error unknown target CPU\n")
    with pytest.raises(dnn.DeviceError, match="PoCL is older than the CPU"):
        pd.create()


def test_each_kernel_can_be_forced_and_turned_off(engine, monkeypatch):
    impls = matmul_desc(engine, 8, 256, 16).impls
    assert len(impls) > 1 and impls[-1] == "generic:gemm:ref"
    for count, impl in enumerate(impls):
        monkeypatch.setenv("DNNPY_SKIP_IMPL", " , ".join(impls[:count]).upper())
        pd = matmul_desc(engine, 8, 256, 16)
        assert (pd.impl, pd.create().impl, product_of_ones(pd)) == (impl, impl, {256})
        assert pd.explain().count("DNNPY_SKIP_IMPL turns it off") == count
    monkeypatch.setenv("DNNPY_SKIP_IMPL", "gemm")
    with pytest.raises(dnn.Unimplemented, match="ref: DNNPY_SKIP_IMPL turns it off"):
        matmul_desc(engine)


def test_an_oversized_buffer_names_its_size_and_the_limit():
    engine = dnn.Engine()
    engine._backend.max_allocation = 2**20
    with pytest.raises(dnn.DeviceError, match=r"\(1024, 512\).* needs 2 MiB.* is 1 MiB"):
        dnn.Memory(engine, dnn.MemoryDesc((1024, 512), "f32"))
    pd = matmul_desc(engine, 70_000, 2, 4, dst="u4")
    with pytest.raises(dnn.DeviceError, match=r"the scratchpad needs 1\.06\d* MiB"):
        product_of_ones(pd)
    assert product_of_ones(matmul_desc(engine)) == {5}


@pytest.mark.opencl
def test_a_full_device_is_a_clear_error_and_the_engine_goes_on(engine, monkeypatch):
    """Drivers report it when a buffer is made, first written, or first used by a launch."""

    def full(*args, **options):
        raise cl.MemoryError("MEM_OBJECT_ALLOCATION_FAILURE")

    stream, pd = dnn.Stream(engine), matmul_desc(engine)
    primitive, args = pd.create(), arguments(pd)
    for owner, name, fake, action in (
        (cl, "Buffer", full, lambda: dnn.Memory(engine, pd.args["src"])),
        (cl, "enqueue_copy", full, lambda: arguments(pd)),
        (cl, "enqueue_nd_range_kernel", full, lambda: primitive.execute(stream, **args)),
        (stream._queue, "launch_eventless", lambda *_: -4, lambda: primitive.bind(**args)(stream)),
    ):
        with monkeypatch.context() as patch, pytest.raises(dnn.DeviceError, match="out of memory"):
            patch.setattr(owner, name, fake)
            action()
        assert product_of_ones(pd, stream=stream) == {5}


@pytest.mark.parametrize(
    ("vendor", "cause"), [("NVIDIA Corporation", "0.5 GB of the GPU"), ("Other", "driver error")]
)
def test_a_gpu_too_full_for_a_context(monkeypatch, vendor, cause):
    def refuse(devices):
        record = cl._cl._ErrorRecord("Context", cl.status_code.OUT_OF_HOST_MEMORY, "")
        raise cl.RuntimeError(record)

    monkeypatch.setattr(cl, "Context", refuse)
    with pytest.raises(dnn.DeviceError, match=cause):
        new_context(SimpleNamespace(vendor=vendor), "starting")


@pytest.mark.skipif(not os.environ.get("FILL_THE_GPU"), reason="it starves the GPU's other users")
def test_a_gpu_that_is_really_full(engine):
    assert engine.device.type & cl.device_type.GPU
    desc = dnn.MemoryDesc((engine.device.max_mem_alloc_size // 8,), "f32")
    stream, held = dnn.Stream(engine), []
    absolute = dnn.EltwiseDesc(engine, alg="abs", src=desc).create()
    with pytest.raises(dnn.DeviceError, match="out of memory"):
        while len(held) * desc.nbytes < 1.25 * engine.device.global_mem_size:
            held.append(dnn.Memory(engine, desc))
            absolute.execute(stream, src=held[-1], dst=held[-1]).wait()
    held.clear()
    assert product_of_ones(matmul_desc(engine), stream=stream) == {5}


def test_an_edit_of_ptx_that_matches_nothing_is_an_error():
    text = ProgramText("", binary_edits=((b".target sm_90", b".target sm_90a"),))
    assert text.edited(b".target sm_90\n") == b".target sm_90a\n"
    with pytest.raises(dnn.DeviceError, match=r"no '\.target sm_90' to edit"):
        dnn.Engine()._backend.compile(
            attrs.evolve(
                text, source="kernel void k() {}", binary_edits=((b".target sm_90", b""),) * 2
            )
        )
