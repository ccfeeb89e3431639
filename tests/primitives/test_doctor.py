"""`dnnpy doctor`."""

import os
import re
import sys
from pathlib import Path

import attrs
import pytest
from runtime_harness import start_python

import dnnpy as dnn
from dnnpy.__main__ import main
from dnnpy._core.device_facts import DeviceFacts
from dnnpy.primitives.doctor import cases, examine, report

pytestmark = pytest.mark.opencl

FEW_CASES = """
from dnnpy.primitives.doctor import cases
rope = [*cases.checked()][-2]
cases.checked = lambda: [rope]
cases.timed = lambda: [("small", cases.matmul(8, 8, 8, "f32:f32:f32"))]
"""
PLANT = """
from dnnpy._codegen import source
read = source._read
source._read = lambda name: read(name).replace({!r}, {!r})
"""


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    """Runs it on few cases, after `code` in the process of each device."""
    monkeypatch.setenv(
        "PYTHONPATH", f"{tmp_path}{os.pathsep}{Path(dnn.__file__).parent.parent}", os.pathsep
    )
    device = os.environ.get("DNNPY_DEVICE", "")

    def doctor(code="", *options):
        (tmp_path / "sitecustomize.py").write_text(FEW_CASES + code)
        return main(["doctor", device, *options]), capsys.readouterr().out

    return doctor


def test_a_healthy_device(doctor, engine):
    status, text = doctor()
    assert status == 0 and text.endswith("All is well.\n") and "FAILED" not in text
    assert all(f"\n  {field.name} " in text for field in attrs.fields(DeviceFacts))
    assert engine.device.driver_version in text and f"dnnpy {dnn.__version__}" in text
    assert re.search(r"generic:rope:vector\*? +f16 +ok", text)
    assert re.search(r"small +[\d.]+ us +\d+ GFLOP/s +\w+:gemm:", text)


def test_a_wrong_kernel_is_named_and_the_rest_go_on(doctor):
    idle = "import dnnpy.primitives.rope as r; type(r.ROPE[0]).launches = lambda *_: []"
    status, text = doctor(idle)
    assert status == 1 and "GFLOP/s" in text
    assert re.search(r"generic:rope:vector.*FAILED: in dst, \d+ of \d+ values differ", text)


def test_a_wrong_reference_is_caught(doctor):
    status, text = doctor(PLANT.format("store_result(sum,", "store_result(sum + 1,"))
    assert status == 1 and re.search("generic:gemm:ref +FAILED: 35 of 35 values are wrong", text)


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_crash_names_its_kernel_and_hides_no_other_device(doctor, monkeypatch, engine):
    [first] = [*report._devices_and_runtimes([os.environ.get("DNNPY_DEVICE", "")])][:1]
    crashing = first[0], "OpenCL"
    found = [crashing, ("gpu:99", "opencl"), first]
    monkeypatch.setattr(report, "_devices_and_runtimes", lambda wanted: found)
    crash = """
import os, sys, dnnpy.primitives.rope as r
if "OpenCL" in sys.orig_argv:
    type(r.ROPE[0]).launches = lambda *_: os.kill(os.getpid(), 9)
"""
    status, text = doctor(crash)
    assert status == 1
    assert re.search(r"rope:vector.*\n  FAILED: the process died(.|\n)*rope:vector.* ok", text)
    assert "FAILED to start: device='gpu:99' matches no OpenCL device" in text
    assert text.endswith(f"FAILED on {first[0]} under OpenCL, gpu:99 under opencl.\n")


def test_a_hang_ends(doctor):
    status, text = doctor("import time; time.sleep(100)", "--timeout=1")
    assert status == 1 and "it had not finished after 1 s" in text


def test_with_no_device_it_says_what_to_install():
    code = """
        import pyopencl, sys
        from dnnpy.__main__ import main
        pyopencl.get_platforms = list
        sys.exit(main(["doctor"]))
    """
    process = start_python(code, prelude="")
    output, errors = process.communicate(timeout=100)
    assert process.returncode == 2 and "pyopencl" in output and "pip install" in errors


@pytest.mark.sampled(8)
@pytest.mark.parametrize(
    "describe", [pytest.param(describe, id=label) for label, describe in cases.checked()]
)
def test_each_case_passes_on_every_kernel(engine, describe):
    lowering = examine.lowerings_of(describe(engine))[0]
    for kernel in set(lowering.selection.ranked) - {lowering.kernels[-1]}:
        assert examine._check(engine, kernel, describe) == "ok"


def test_the_cases_reach_every_generic_kernel_of_their_primitives(engine):
    reached = {kernel.name for kernel in examine._usable_kernels(engine)}
    lists = [examine.lowerings_of(describe(engine))[0].kernels for _, describe in cases.checked()]
    names = {kernel.name for each in lists for kernel in each[:-1] if kernel.family == "generic"}
    assert len(names) > 20
    for_cpus = {
        name for name in names if engine.kind == "gpu" and re.search(":(cpu_|serial)", name)
    }
    assert names - reached <= for_cpus
