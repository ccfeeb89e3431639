"""NVIDIA's compute-sanitizer watches every kernel that runs on its GPUs, under the CUDA runtime."""

import gc
import re
import shutil

import pytest
from runtime_harness import run_python

from dnnpy._codegen.kernel import Kernel

pytestmark = pytest.mark.skipif(
    not shutil.which("compute-sanitizer") or not shutil.which("nvidia-smi"),
    reason="needs an NVIDIA GPU and compute-sanitizer",
)

PRELUDE = """
from convolution_harness import LAYERS
from nvidia_cases import CASES, blocks, dense, quantized, w4a8
from oclgrind_cases import *

def tensor_core_problems():
    names = "u4 ragged", "u4 ragged prompt", "u4 fused", "f16 all transposed", "bf16 ragged"
    splits = quantized(13, 8200, 100), quantized(150, 8200, 100), dense(150, 2200, 296)
    schemes = blocks(5, 2304, 300, "f16", "nf4"), w4a8(150, 2176, 300)
    for case in (*map(CASES.get, names), *splits, *schemes):
        yield partial(dnn.MatmulDesc, **case)
    for kind, arguments in map(LAYERS.get, ("3x3", "stem")):
        yield partial(kind, **arguments)
    for queries, size in ((1, 128), (77, 80), (333, 128)):
        case = problem(queries, 1100, (4, 1), size, "bf16", page=400, causal=True, **ALL_OPTIONS)
        yield partial(dnn.AttentionDesc, **case)

def run_every_kernel(problems, family=""):
    stream = dnn.Stream(dnn.Engine("gpu", runtime="cuda"))
    for describe in problems:
        for impl in (name for name in describe(stream.engine).impls if name.startswith(family)):
            run(stream, pd := describe(stream.engine, impl=impl))
            print(*(lowering.impl for lowering in pd._state.lowerings))
"""


def under_memcheck(code, folder):
    """The first run fills the cache, so that the second has no OpenCL in it."""
    settings = {"prelude": PRELUDE, "DNNPY_CACHE_DIR": folder, "DNNPY_DISK_CACHE": 1}
    run_python(code, **settings)
    options = ["--error-exitcode", "1", "--padding", "64", "--report-api-errors", "no"]
    return run_python(code, launcher=["compute-sanitizer", *options], **settings)


@pytest.mark.parametrize("family", ["generic", "nvidia"])
def test_no_kernel_strays(tmp_path, family):
    problems = "[*gemms(), *others(), *attentions()]"
    if family == "nvidia":
        problems = "tensor_core_problems()"
    output = under_memcheck(f"run_every_kernel({problems}, {family!r})", tmp_path)
    assert "ERROR SUMMARY: 0 errors" in output
    kernels = {each.name for each in gc.get_objects() if issubclass(type(each), Kernel)}
    kernels = {name for name in kernels if not re.search(":(cpu_|serial)", name)}  # Not for GPUs.
    assert set(output.split()) >= {name for name in kernels if name.startswith(family)}


def test_a_planted_fault_is_found(tmp_path):
    code = """
        plant("gpu/generic/gemm/ref.cl", "k < start + length", "k <= start + length")
        run_every_kernel([next(gemms())], "generic:gemm:ref")
    """
    with pytest.raises(AssertionError, match="Invalid __global__ read"):
        under_memcheck(code, tmp_path)
