"""The CUDA runtime beside torch, where there is an NVIDIA GPU."""

import gc
import threading

import numpy as np
import pytest
from harness import random_arguments
from nvidia_cases import CASES, quantized
from runtime_harness import filled, matmul_desc, product_of_ones, run_python

import dnnpy as dnn
from dnnpy import Memory, MemoryDesc

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

ROWS = MemoryDesc((64, 1024), "f32")
LONG = 10**9  # cycles


@pytest.fixture(scope="module")
def engine():
    return dnn.Engine("gpu", runtime="cuda")


def current(engine):
    return dnn.Stream.from_cuda(engine, torch.cuda.current_stream())


def doubler(engine):
    return dnn.EltwiseDesc(engine, "linear", ROWS, alpha=2).create()


def on_device(pd, values):
    return {n: Memory.from_numpy(pd.engine, values[n], d) for n, d in pd.args.items()}


def matmul(problem, impl=None):
    return lambda engine: dnn.MatmulDesc(engine, **problem, impl=impl)


_TABLE, _INDICES = MemoryDesc((64, 512), "f32"), MemoryDesc((64,), "s32")
PRIMITIVES = {
    **{f"split {i}": matmul(quantized(48, 16384, 256), i) for i in ("mma_decode", "mma", "wgmma")},
    "copied operands": matmul(CASES["mxfp8"]),
    "generic split": lambda e: matmul_desc(e, 1, 8192, 16),
    "fc": lambda e: dnn.FullyConnectedDesc(e, ROWS, ROWS, MemoryDesc((64, 64), "f32")),
    "reorder": lambda e: dnn.ReorderDesc(e, ROWS, MemoryDesc(ROWS.dims, "u4", "Ab24a")),
    "concat": lambda e: dnn.ConcatDesc(e, [ROWS, _TABLE], 1),
    "softmax": lambda e: dnn.SoftmaxDesc(e, ROWS),
    "norm": lambda e: dnn.RmsNormDesc(e, ROWS),
    "binary": lambda e: dnn.BinaryDesc(e, "mul", ROWS, ROWS, ROWS),
    "gather": lambda e: dnn.GatherDesc(e, ROWS, _INDICES, ROWS),
}


@pytest.mark.parametrize("name", PRIMITIVES)
def test_torch_captures_a_first_call_and_the_bits_are_opencls(engine, rng, name):
    opencl = PRIMITIVES[name](dnn.Engine.default("gpu", runtime="opencl"))
    values = random_arguments(rng, opencl.args)
    opencl.create().execute(dnn.Stream(opencl.engine), **(expected := on_device(opencl, values)))
    pd = PRIMITIVES[name](engine)
    bound = pd.create().bind(**(args := on_device(pd, values)))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        stream = current(engine)
        before = engine.buffers_allocated, engine.programs_built
        bound(stream)
        assert (engine.buffers_allocated, engine.programs_built) == before
    for _ in range(2):
        args["dst"].write(current(engine), values["dst"])
        graph.replay()
        assert args["dst"].numpy().tobytes() == expected["dst"].numpy().tobytes()


def test_a_capture_takes_imports_steps_builds_and_garbage_between_torchs_kernels(engine):
    x, graph, own = torch.ones(ROWS.dims, device="cuda"), torch.cuda.CUDAGraph(), dnn.Stream(engine)
    memory, garbage = Memory.from_dlpack(engine, x), Memory(engine, ROWS)
    with own.record() as step:
        doubler(engine).execute(own, src=memory, dst=memory)
    with torch.cuda.graph(graph):
        step(current(engine))
        y = x + 1
        del garbage
        gc.collect()
        shared = Memory.from_dlpack(engine, y)
        triple = dnn.EltwiseDesc(engine, "linear", ROWS, alpha=3, beta=0.5).create()
        triple.execute(current(engine), src=shared, dst=shared)
        z = torch.from_dlpack(shared) - 0.5
        del shared
    for expected in (9, 15):
        graph.replay()
        assert (z == expected).all()


@pytest.mark.parametrize("names_stream", [False, True])
def test_work_on_either_side_of_a_handover_is_awaited(engine, names_stream):
    ours, theirs, double = dnn.Stream(engine), torch.cuda.Stream(), doubler(engine)
    dst = filled(engine, ROWS, 0)
    with torch.cuda.stream(theirs):
        x = torch.zeros(ROWS.dims, device="cuda")
        x.add_(1).sum()
        torch.cuda._sleep(LONG)
        x.add_(2)
        src = Memory.from_dlpack(engine, x, stream=ours if names_stream else None)
        assert theirs.query() != names_stream
    double.execute(ours, src=src, dst=dst)
    assert (torch.from_dlpack(dst) == 6).all()


def test_torch_does_not_reuse_a_dropped_tensor_that_our_stream_will_read(engine):
    ours, dst, double = dnn.Stream(engine), filled(engine, ROWS, 0), doubler(engine)
    src = Memory.from_dlpack(engine, torch.ones(ROWS.dims, device="cuda"))
    with torch.cuda.stream(torch.cuda.ExternalStream(ours.cuda_stream)):
        torch.cuda._sleep(LONG)
    double.execute(ours, src=src, dst=dst)
    del src
    litter = [torch.full(ROWS.dims, 7.0, device="cuda") for _ in range(8)]
    assert (dst.numpy() == 2).all(), litter


@pytest.mark.parametrize("columns", [8, 1024])
def test_a_write_need_not_block_and_streams_wait_for_each_other(engine, columns):
    held, other, double = torch.cuda.Stream(), dnn.Stream(engine), doubler(engine)
    first = dnn.Stream.from_cuda(engine, held)
    src, dst = filled(engine, ROWS, 0), filled(engine, ROWS, 0)
    part = src.submemory((64, columns), (0, 0))
    with torch.cuda.stream(held):
        torch.cuda._sleep(2 * LONG)
    for value in (1, 2):
        done = part.write(first, np.full((64, columns), value), blocking=False)
    double.execute(other, [done], src=src, dst=dst)
    assert not held.query()
    assert (dst.numpy()[:, :columns] == 4).all()


def test_a_thread_with_no_context_is_left_with_none(engine):
    from cuda.bindings import driver

    seen = []

    def work():
        seen.append(product_of_ones(matmul_desc(dnn.Engine("gpu", runtime="cuda"), k=77)))
        seen.append(int(driver.cuCtxGetCurrent()[1]))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert seen == [{77}, 0]


def test_cupys_stream_and_a_raw_handle_serve_too(engine):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as theirs:
        x = cupy.ones(ROWS.dims, cupy.float32)
        for handle in (theirs, theirs.ptr):
            stream = dnn.Stream.from_cuda(engine, handle)
            memory = Memory.from_dlpack(engine, x, stream=stream)
            doubler(engine).execute(stream, src=memory, dst=memory)
        assert bool((x == 4).all())


def test_a_warm_cache_makes_no_opencl_context_and_no_icd_file_is_needed(tmp_path):
    code = "print(product_of_ones(matmul_desc(dnn.Engine('gpu', runtime='cuda'))))"
    settings = {"DNNPY_CACHE_DIR": tmp_path, "DNNPY_DISK_CACHE": 1, "OCL_ICD_VENDORS": tmp_path}
    assert run_python(code, **settings) == "{5.0}"
    assert run_python(f"import pyopencl; pyopencl.Context = None; {code}", **settings) == "{5.0}"


def test_opencl_on_a_gpu_points_to_the_cuda_runtime():
    with pytest.raises(dnn.InvalidArguments, match="runtime='cuda'"):
        Memory.from_dlpack(dnn.Engine.default("gpu", runtime="opencl"), torch.ones(2).cuda())
