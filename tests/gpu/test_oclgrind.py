"""Oclgrind, a simulator, watches every access that the generic and CPU kernels make."""

import gc
import re
import shutil

import pytest
from runtime_harness import output_of, start_python

from dnnpy._codegen.kernel import Kernel

pytestmark = pytest.mark.skipif(not shutil.which("oclgrind"), reason="oclgrind is not installed")


def under_oclgrind(code, log):
    """It exits with 0 whatever it finds, so the log is the verdict."""
    log.touch()
    # It cannot run the LLVM intrinsic that an inlined `restrict` becomes.
    launcher = ["oclgrind", "--data-races", "--build-options", "-Drestrict=", "--log", str(log)]
    return start_python(code, launcher, "from oclgrind_cases import *\n", DNNPY_DISK_CACHE=0)


def kernel_names():
    return {each.name for each in gc.get_objects() if issubclass(type(each), Kernel)}


def test_no_kernel_strays_or_races(tmp_path):
    code = """
        run_all(simulator(kind="gpu", compute_units=8), [*gemms(), *others(), *attentions()])
        run_all(simulator(kind="cpu", compute_units=2, vector_width=8), others())
        for width in (8, 16):
            cpu = simulator(kind="cpu", compute_units=2, vector_width=width)
            run_all(cpu, [*gemms(), *attentions()], "cpu")
        for impl, describe in emulated():
            run_all(cpu, [describe], forced=impl)
    """
    checked = set(output_of(under_oclgrind(code, tmp_path / "log")).split())
    assert (tmp_path / "log").read_text() == ""
    # It has no sub-groups and no PTX: guard bytes watch the Intel and NVIDIA kernels.
    assert checked >= {name for name in kernel_names() if name.startswith(("generic", "cpu"))}


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("item >= (long)BATCH * M * N", "item > (long)BATCH * M * N", "data race"),
        ("k < start + length", "k <= start + length", "Invalid read"),
    ],
)
def test_a_planted_fault_is_found(tmp_path, old, new, complaint):
    code = f"""
        plant("gpu/generic/gemm/ref.cl", {old!r}, {new!r})
        run_all(simulator(), gemms())
    """
    with pytest.raises(AssertionError, match=re.compile(f"generic:gemm:ref>.*{complaint}", re.S)):
        output_of(under_oclgrind(code, tmp_path / "log"))
