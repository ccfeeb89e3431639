"""What can be known of the CUDA runtime with no GPU, on a stand-in for the driver."""

import gc

import numpy as np
import pytest
from runtime_harness import arguments, filled, matmul_desc, product_of_ones, run_python
from simulated_cuda import SimulatedDriver

import dnnpy as dnn
from dnnpy._runtime.opencl import compiler


@pytest.fixture
def driver(monkeypatch):
    if any(device.platform.name == "NVIDIA CUDA" for device in dnn.devices()):
        pytest.skip("a stand-in would get the real driver's objects to free")
    gc.collect()
    yield SimulatedDriver().install(monkeypatch)
    gc.collect()


@pytest.fixture
def engine(driver):
    return dnn.Engine("gpu", runtime="cuda")


def callers_stream(driver):
    return int(driver.cuStreamCreate(0))


@pytest.mark.parametrize("contexts", [[], [0x1234]])
def test_the_threads_context_is_left_as_it_was(driver, engine, contexts):
    driver.thread.contexts = list(contexts)
    pd, stream = matmul_desc(engine, k=2, n=4, dst="u4"), dnn.Stream(engine)
    args = arguments(pd)
    with stream.record() as step:
        pd.create().execute(stream, **args)
    for call in (step, pd.create().bind(**args), lambda s: pd.create().execute(s, **args)):
        args["dst"].write(stream, np.zeros((4, 4)))
        call(stream).wait()
        assert (args["dst"].numpy() == 2).all()
    assert driver.thread.contexts == contexts


def test_a_step_is_one_launch_of_a_graph(driver, engine):
    pd, stream = matmul_desc(engine, k=2, n=4, dst="u4"), dnn.Stream(engine)
    with stream.record() as step:
        pd.create().execute(stream, **arguments(pd))
    driver.calls.clear()
    step(stream)
    assert [call for call in driver.calls if "Launch" in call] == ["cuGraphLaunch"]


def test_a_captured_call_only_launches_and_its_workspace_outlives_the_stream(driver, engine):
    pd, handle = matmul_desc(engine, k=2, n=4, dst="u4"), callers_stream(driver)
    args, stream = arguments(pd), dnn.Stream.from_cuda(engine, handle)
    bound = pd.create().bind(**args)
    driver.cuStreamBeginCapture(handle)
    driver.calls.clear()
    bound(stream)
    assert not {
        call for call in driver.calls if "Mem" in call or "Sync" in call or "Module" in call
    }
    for action in (
        stream.wait,
        args["dst"].numpy,
        lambda: args["src"].write(stream, np.ones((4, 2))),
    ):
        with pytest.raises(dnn.InvalidArguments, match="cannot be captured"):
            action()
    graph = driver.cuGraphInstantiate(driver.cuStreamEndCapture(handle), 0)
    del bound
    assert product_of_ones(matmul_desc(engine, 9999, 2, 4, dst="u4"), stream=stream) == {2}
    gc.collect()
    assert (args["dst"].numpy() == 0).all()
    driver.cuGraphLaunch(graph, 1)
    assert (args["dst"].numpy() == 2).all()


def test_a_borrowed_tensor_is_held_until_the_stream_is_done_with_it(driver, engine):
    stream, owner = dnn.Stream(engine), filled(engine, dnn.MemoryDesc((4, 5), "f32"), 3)
    pd, address = matmul_desc(engine), owner._placement.buffer.handle
    args = arguments(pd) | {"src": dnn.Memory.from_dlpack(engine, owner)}
    pd.create().execute(stream, **args)
    driver.busy.add(stream.cuda_stream)
    del owner, args["src"]
    assert address in driver.allocations
    stream.wait()
    assert address not in driver.allocations and (args["dst"].numpy() == 15).all()


def test_the_taker_of_a_memory_waits_for_its_writer(driver, engine):
    pd, stream = matmul_desc(engine), dnn.Stream(engine)
    pd.create().execute(stream, **(args := arguments(pd)))
    driver.busy.add(stream.cuda_stream)
    for taker, waits in ((stream.cuda_stream, 0), (-1, 0), (None, 1), (callers_stream(driver), 1)):
        driver.calls.clear()
        args["dst"].__dlpack__(stream=taker)
        assert driver.calls.count("cuStreamWaitEvent") == waits


def test_all_that_it_takes_from_the_driver_goes_back(driver):
    engine = dnn.Engine("gpu", runtime="cuda")
    stream, large = dnn.Stream(engine), dnn.Memory(engine, dnn.MemoryDesc((2**16,), "f32"))
    large.write(stream, np.ones(2**16), blocking=False)
    with stream.record() as step:
        matmul_desc(engine).create().execute(stream, **arguments(matmul_desc(engine)))
    step(stream).wait()
    del engine, stream, large, step
    gc.collect()
    assert not driver.allocations and not driver.objects


def test_first_use_checks_run_under_cuda_but_not_during_a_capture(
    driver, engine, monkeypatch, tmp_path
):
    monkeypatch.setenv("DNNPY_CHECK_KERNELS", "all")
    monkeypatch.setenv("DNNPY_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("DNNPY_DISK_CACHE", raising=False)
    handle = callers_stream(driver)
    dnn.Stream.from_cuda(engine, handle)
    driver.cuStreamBeginCapture(handle)
    with pytest.warns(dnn.KernelCheckWarning, match="runs without a check: a CUDA graph"):
        matmul_desc(engine, k=6)
    driver.cuStreamEndCapture(handle)
    assert "cuLaunchKernelEx" not in driver.calls and not any(tmp_path.iterdir())
    assert "first-use" not in matmul_desc(engine, k=7).explain()
    assert len([*(tmp_path / "verdicts-v1").iterdir()]) == 1


def test_a_warm_cache_needs_no_opencl_context(driver, monkeypatch, tmp_path):
    monkeypatch.setenv("DNNPY_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("DNNPY_DISK_CACHE", raising=False)
    assert product_of_ones(matmul_desc(dnn.Engine("cpu", runtime="opencl"), impl="ref")) == {5}
    monkeypatch.delattr(compiler, "_compiling_context")
    assert product_of_ones(matmul_desc(dnn.Engine("gpu", runtime="cuda"), impl="ref")) == {5}


def test_objects_of_the_other_runtime_are_refused_by_name(driver, engine):
    other, memory = (
        dnn.Engine("cpu", runtime="opencl"),
        filled(engine, dnn.MemoryDesc((1,), "f32"), 1),
    )
    pd = matmul_desc(engine)
    for action, message in (
        (lambda: engine.context, "engine.context is OpenCL's"),
        (lambda: dnn.Stream(engine).queue, "stream.queue is OpenCL's"),
        (lambda: memory.buffer, "memory.buffer is OpenCL's"),
        (lambda: dnn.Stream.from_cuda(other, 0), r"needs an Engine\(runtime='cuda'\)"),
        (lambda: dnn.Stream.from_cuda(engine, "main"), "must be an integer"),
        (lambda: dnn.Stream.from_cuda(engine, 2), "each thread"),
        (lambda: dnn.Stream.from_cuda(engine, 0x999900), "not in the primary context"),
        (lambda: pd.create().execute(dnn.Stream(other), **arguments(pd)), "another context"),
        (lambda: dnn.Memory.from_dlpack(engine, np.ones(2)), "on the host, but .* cuda:0"),
    ):
        with pytest.raises(dnn.InvalidArguments, match=message):
            action()
    with pytest.raises(dnn.DeviceError, match=r"'gpu:1' matches no CUDA device.*Simulated GPU\)"):
        dnn.Engine("gpu:1", runtime="cuda")


@pytest.mark.parametrize(
    ("prelude", "message"),
    [
        ("import sys; sys.modules['cuda'] = None", "pip install '.[cuda]'"),
        ("", "needs an NVIDIA GPU"),
    ],
)
def test_a_missing_part_is_named(prelude, message):
    code = """
        try:
            dnn.Engine(runtime="cuda")
        except dnn.DeviceError as error:
            print(error)
    """
    prelude += "\nimport dnnpy as dnn\n"
    assert message in run_python(code, prelude=prelude, CUDA_VISIBLE_DEVICES="", DNNPY_DEVICE="gpu")
