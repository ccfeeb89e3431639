"""Finding devices, adopting the caller's OpenCL objects, and fork."""

import importlib.metadata
import os
from types import SimpleNamespace

import attrs
import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from harness import check_matmul
from runtime_harness import arguments, matmul_desc, product_of_ones, run_python

import dnnpy as dnn
from dnnpy.__main__ import main
from dnnpy._runtime.opencl import devices, program

GPU, CPU = cl.device_type.GPU, cl.device_type.CPU


def fake_platform(name, *devices):
    platform = SimpleNamespace(name=name, version="1")
    found = [
        SimpleNamespace(name=model, type=kind, extensions=extensions, platform=platform)
        for model, kind, extensions in devices
    ]
    platform.get_devices = lambda: found
    return platform


@pytest.fixture
def many_devices(monkeypatch):
    def fail():
        raise cl.LogicError("a broken driver")

    platforms = [
        fake_platform("Portable Computing Language", ("pthread", CPU, "")),
        fake_platform("Portable Computing Language", ("pthread", CPU, "")),
        SimpleNamespace(name="Broken", version="1", get_devices=fail),
        fake_platform("Intel(R) OpenCL", ("Xeon", CPU, "")),
        fake_platform("Intel(R) OpenCL Graphics", ("Iris", GPU, "")),
        fake_platform("NVIDIA CUDA", ("H100", GPU, "cl_nv_device_attribute_query")),
    ]
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
    monkeypatch.setattr(devices, "_discover", devices._discover.__wrapped__)


def test_devices_come_best_first_and_once_each(many_devices):
    assert [device.name for device in dnn.devices()] == ["H100", "Iris", "Xeon", "pthread"]


def test_pocls_cuda_device_is_not_taken_for_nvidias_driver(monkeypatch):
    real = dnn.Engine("cpu", runtime="opencl").device

    class Answering:
        """What both drivers say of an H100."""

        name, type, extensions = "H100", GPU, "cl_nv_device_attribute_query"
        compute_capability_major_nv, compute_capability_minor_nv = 9, 0

        def __init__(self, platform):
            self.platform = SimpleNamespace(name=platform, version="OpenCL 3.0 CUDA 12.8.51")

        def __getattr__(self, query):
            return getattr(real, query)

    nvidia, pocl = Answering("NVIDIA CUDA"), Answering("Portable Computing Language")
    facts = [devices.facts_of(device) for device in (nvidia, pocl)]
    assert [(f.nvidia_sm, f.cuda_version) for f in facts] == [(90, (12, 8)), (0, (0, 0))]
    monkeypatch.setattr(devices, "devices", lambda: [pocl])
    with pytest.raises(dnn.DeviceError, match="NVIDIA's OpenCL compiler"):
        devices.nvidia_device("H100", 0)


@pytest.mark.opencl
def test_a_kernel_that_was_built_for_smaller_work_groups_is_respected(monkeypatch, caplog, rng):
    monkeypatch.setattr(program, "work_group_limit", lambda kernel, device: 24)
    launched, launch_arguments = [], program.launch_arguments

    def noted(kernel, global_size, local_size):
        launched.append(np.prod(local_size))
        return launch_arguments(kernel, global_size, local_size)

    monkeypatch.setattr(program, "launch_arguments", noted)
    pd = matmul_desc(dnn.Engine(), 70, 64, 64, impl="generic")
    check_matmul(pd, dnn.Stream(pd.engine), rng)
    assert pd.create().impl != pd.impl
    assert "as built it allows 24" in caplog.text
    assert max(launched) <= 24


@pytest.mark.parametrize(
    ("selector", "name"),
    [("", "H100"), ("gpu:1", "Iris"), (" CPU ", "Xeon"), ("pocl", "pthread"), ("intel:1", "Xeon")],
)
def test_selectors(many_devices, selector, name):
    assert devices.find_device(selector).name == name


@pytest.mark.opencl
def test_a_selector_that_matches_nothing_lists_the_devices(many_devices, monkeypatch):
    with pytest.raises(dnn.DeviceError, match=r"'gpu:2' matches no.*gpu:1 \(Iris"):
        dnn.Engine("gpu:2")
    with pytest.raises(dnn.InvalidArguments, match="must be an index"):
        dnn.Engine("gpu:first")
    monkeypatch.setenv("DNNPY_DEVICE", "abacus")
    with pytest.raises(dnn.DeviceError, match="'abacus' matches no"):
        dnn.Engine()


def test_the_devices_command(engine, capsys):
    assert main(["devices"]) == 0
    listed = capsys.readouterr().out.splitlines()
    assert len(listed) == len(dnn.devices())
    (selector,) = [
        line.split()[0]
        for line in listed
        if f"{engine.device.name.strip()} ({engine.device.platform.name}," in line
    ][:1]
    assert dnn.Engine(selector).device.name == engine.device.name


@pytest.mark.opencl
def test_with_no_driver_import_works_and_an_engine_says_how_to_get_one(tmp_path):
    code = """
        os.environ.pop("OCL_ICD_FILENAMES", None)
        os.environ["PYOPENCL_HOME"] = os.environ["OCL_ICD_VENDORS"]
        print(dnn.devices())
        try:
            dnn.Engine()
        except dnn.DeviceError as error:
            print(error)
    """
    found, message = run_python(code, OCL_ICD_VENDORS=tmp_path).splitlines()
    assert found == "[]"
    assert "no OpenCL device" in message and "pip install '.[cpu]'" in message


def test_import_starts_no_opencl_and_loads_no_extra():
    code = """
        import sys, pyopencl as cl
        cl.get_platforms = cl.create_some_context = None
        import dnnpy, dnnpy.bench, dnnpy.checkpoints
        dnnpy.Attr(post_ops=[dnnpy.post_ops.Binary("add", dnnpy.MemoryDesc((2, 3), "f16"))])
        print(sorted({"torch", "gguf", "onnx", "safetensors"} & set(sys.modules)))
    """
    assert run_python(code, prelude="") == "[]"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_fork_works_before_the_first_engine_and_is_refused_after():
    code = """
        import signal

        def in_child(*actions):
            if os.fork() == 0:
                signal.alarm(300)
                for action in actions:
                    try:
                        print(action(), flush=True)
                    except dnn.DeviceError as error:
                        print("refused" if "spawn" in str(error) else error, flush=True)
                os._exit(0)
            assert os.wait()[1] == 0

        in_child(lambda: product_of_ones(matmul_desc(dnn.Engine())))
        engine = dnn.Engine()
        stream, pd = dnn.Stream(engine), matmul_desc(engine)
        primitive, args = pd.create(), arguments(pd)
        bound = primitive.bind(**args)
        done, context = bound(stream), dnn.Engine(runtime="opencl").context
        in_child(
            dnn.Engine, dnn.devices, stream.wait, done.wait, args["dst"].numpy,
            primitive.cache_blob,
            lambda: dnn.Engine.from_context(context),
            lambda: dnn.Stream(engine),
            lambda: dnn.Memory(engine, pd.args["src"]),
            lambda: args["src"].write(stream, np.ones((4, 5))),
            lambda: primitive.execute(stream, **args),
            lambda: bound(stream),
            lambda: matmul_desc(engine, k=6).create(),
        )
        print(product_of_ones(pd))
    """
    assert run_python(code).splitlines() == ["{5.0}", *["refused"] * 13, "{5.0}"]


def test_f16_needs_no_extension():
    engine = dnn.Engine()
    hidden = engine._backend.facts.extensions - {"cl_khr_fp16"}
    engine._backend.facts = attrs.evolve(engine._backend.facts, extensions=hidden)
    for impl in matmul_desc(engine, 1, 2, 1, "f16", "f16").impls:
        pd = matmul_desc(engine, 1, 2, 1, "f16", "f16", impl=impl)
        args = arguments(pd, src=[[1.5, 2]], weights=[[2], [0.25]])
        pd.create().execute(dnn.Stream(engine), **args)
        assert args["dst"].numpy() == 3.5, impl
    assert not any(
        "EXTENSION cl_khr_fp16" in t.source for t in engine._backend.programs._programs._entries
    )


def test_f64_is_refused_where_the_device_lacks_it():
    engine = dnn.Engine()
    engine._backend.facts = attrs.evolve(engine._backend.facts, extensions=frozenset())
    with pytest.raises(dnn.Unimplemented, match="lacks cl_khr_fp64"):
        matmul_desc(engine, dtype="f64")


@pytest.mark.opencl
def test_two_contexts_take_turns(engine):
    engines = [engine, dnn.Engine(engine.device)]
    assert [product_of_ones(matmul_desc(each)) for each in engines * 2] == [{5}] * 4


@pytest.mark.opencl
def test_the_callers_queue_and_buffer_are_used_with_no_copy(engine):
    context = cl.Context([engine.device])
    queue = cl.CommandQueue(context)
    array = pyopencl.array.to_device(queue, np.arange(16, dtype=np.float32))
    engine = dnn.Engine.from_context(context)
    stream = dnn.Stream.from_queue(engine, queue)
    window = dnn.MemoryDesc((2, 2), "f32", strides=(4, 1))
    src = dnn.Memory.from_buffer(engine, window, array.data, offset=4)
    weights = dnn.Memory.from_array(pyopencl.array.to_device(queue, np.eye(2, dtype=np.float32)))
    result = pyopencl.array.zeros(queue, (2, 2), np.float32)
    dst = dnn.Memory.from_array(result)
    primitive = dnn.MatmulDesc(engine, window, weights.desc, dst.desc).create()
    primitive.execute(stream, src=src, weights=weights, dst=dst)
    assert (stream.queue, src.buffer) == (queue, array.data)
    assert result.get().tolist() == [[1, 2], [5, 6]]


@pytest.mark.opencl
def test_objects_of_another_context_are_refused(engine, stream):
    other, pd = dnn.Engine(engine.device), matmul_desc(engine)
    args, foreign = arguments(pd), arguments(matmul_desc(other))
    primitive = pd.create()
    primitive.execute(stream, **args)
    for action in (
        lambda: primitive.execute(stream, **{**args, "src": foreign["src"]}),
        lambda: primitive.execute(dnn.Stream(other), **args),
        lambda: primitive.bind(**args)(dnn.Stream(other)),
        lambda: dnn.Stream.from_queue(other, stream.queue),
        lambda: dnn.Memory.from_buffer(other, pd.args["src"], args["src"].buffer),
        lambda: foreign["src"].write(stream, np.ones((4, 5))),
        lambda: primitive.execute(stream, [cl.enqueue_marker(dnn.Stream(other).queue)], **args),
    ):
        with pytest.raises(dnn.InvalidArguments, match=r"another (engine's )?context"):
            action()


def test_the_runtime_of_the_cpu_extra_is_found_where_it_is_installed():
    is_installed = any(importlib.metadata.distributions(name="intel-opencl-rt"))
    is_found = any(device.platform.name == "Intel(R) OpenCL" for device in dnn.devices())
    assert is_found or not is_installed


def test_two_intel_gpus_on_platforms_of_one_name_are_both_kept(many_devices, monkeypatch):
    platforms = [fake_platform("Intel(R) OpenCL Graphics", (n, GPU, "")) for n in ("Arc", "UHD")]
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms * 2)
    assert [device.name for device in dnn.devices()] == ["Arc", "UHD"]


@pytest.mark.parametrize(
    ("has_gpu", "registered", "is_added"),
    [(True, None, True), (False, None, False), (True, "pocl.icd", False)],
)
def test_nvidias_library_is_found_without_its_icd_file(
    monkeypatch, tmp_path, has_gpu, registered, is_added
):
    if registered:
        (tmp_path / registered).touch()
    monkeypatch.setattr(devices, "_NVIDIA_DEVICE_FILES", [tmp_path] * has_gpu)
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    monkeypatch.setenv("OCL_ICD_FILENAMES", "mine.so")
    devices._announce_unregistered_drivers()
    libraries = os.environ["OCL_ICD_FILENAMES"].split(os.pathsep)
    assert libraries[0] == "mine.so" and ("libnvidia-opencl.so.1" in libraries) == is_added


def test_where_it_is_absent_the_error_says_what_to_install(many_devices):
    with pytest.raises(dnn.DeviceError, match=r"not found for T4.*libnvidia-opencl\.so\.1"):
        devices.nvidia_device("T4", 0)


def test_the_runtime_is_checked_and_the_variable_is_only_a_default(monkeypatch):
    with pytest.raises(dnn.InvalidArguments, match="runtime='metal' is not one of opencl, cuda"):
        dnn.Engine(runtime="metal")
    with pytest.raises(dnn.InvalidArguments, match="takes a GPU"):
        dnn.Engine("cpu", runtime="cuda")
    monkeypatch.setenv("DNNPY_RUNTIME", " CUDA ")
    assert dnn.Engine(dnn.devices()[0]).runtime == "opencl"
    monkeypatch.setenv("DNNPY_RUNTIME", "cud")
    with pytest.raises(dnn.InvalidArguments, match="DNNPY_RUNTIME='cud'"):
        dnn.Engine()


def test_there_is_one_default_engine():
    result = dnn.matmul(np.ones((1, 2), "f"), np.ones((2, 1), "f"))
    assert result == 2 and dnn.Engine.default() is dnn.Engine.default()
    assert dnn.Engine.default().programs_built > 0
