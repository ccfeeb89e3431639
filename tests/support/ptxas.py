"""Compiles NVIDIA kernels with no GPU: clang makes PTX, and ptxas 12 or 13 assembles it."""

import functools
import importlib.metadata
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from dnnpy._core.device_facts import DeviceFacts
from dnnpy._runtime.cuda.ptx import translate
from dnnpy.primitives.base.dispatch import Policy
from dnnpy.primitives.base.lowering import Lowering
from dnnpy.primitives.base.plan import plan
from dnnpy.primitives.gemm import GEMM, gemm_work
from dnnpy.primitives.matmul import matmul_views

_LIBCLC = Path("/usr/lib/clc/nvptx64--nvidiacl.bc")
_PTXAS = {
    major: file.locate()
    for major, name in ((12, "nvidia-cuda-nvcc-cu12"), (13, "nvidia-cuda-nvcc"))
    for wheel in importlib.metadata.distributions(name=name)
    for file in wheel.files
    if file.name == "ptxas"
}
IS_AVAILABLE = bool(shutil.which("clang-15") and len(_PTXAS) == 2 and _LIBCLC.exists())
CARDS = {
    75: (40, 64), 80: (108, 163), 86: (82, 99), 89: (128, 99),
    90: (132, 227), 100: (148, 227), 120: (170, 99),
}  # fmt: skip
"""Multiprocessors, and the KB of shared memory that a work-group can ask for."""


def nvidia_facts(sm, cuda=(13, 0), runtime="opencl", units=None):
    return DeviceFacts(
        name=f"sm_{sm}", kind="gpu", compute_units=units or CARDS[sm][0], max_work_group=1024,
        local_memory=49152, max_parameter_bytes=4352, nvidia_sm=sm, cuda_version=cuda,
        dynamic_shared=1024 * CARDS[sm][1] * (runtime == "cuda"),
    )  # fmt: skip


SETUPS = {f"sm_{sm}": nvidia_facts(sm, runtime="cuda") for sm in CARDS} | {
    "sm_80-opencl": nvidia_facts(80),
    "sm_90-opencl": nvidia_facts(90),
    "sm_90-cuda12.4": nvidia_facts(90, (12, 4), "cuda"),
    "sm_90-cuda12.8": nvidia_facts(90, (12, 8), "cuda"),
    "sm_90-cuda12.8-opencl": nvidia_facts(90, (12, 8)),
}


def _facts(target):
    return target if isinstance(target, DeviceFacts) else nvidia_facts(target)


def lower(target, attr, impl=None, **descs):
    """`target` is a compute capability, or a device's facts."""
    [(_, problem)] = gemm_work(matmul_views(descs, attr), attr)
    return Lowering(GEMM, problem, Policy(_facts(target), impl))


def programs(lowering):
    steps = plan(lowering.selection.ranked[0], lowering.folded, lowering.policy.facts)
    return [step.launch.text for step in steps]


@functools.lru_cache(maxsize=256)
def _clang(source):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.cl").write_text(source)
        ptx = _run(
            "clang-15 -x cl -cl-std=CL1.2 -target nvptx64--nvidiacl -march=sm_80 -O3 -S k.cl -o - "
            "-Werror=pedantic -Wno-gnu-empty-initializer -Xclang -target-feature -Xclang +ptx75 "
            f"-mllvm -inline-threshold=10000 -Xclang -mlink-builtin-bitcode -Xclang {_LIBCLC}",
            folder,
        ).stdout
        preprocessed = _run("clang-15 -x cl -cl-no-stdinc -E k.cl", folder).stdout
    for sizes, entry in re.findall(r"reqd_work_group_size\((.+)\)\)\) void (\w+)", preprocessed):
        sizes = str(eval(sizes.replace("/", "//"), {})).strip("()")
        ptx = re.sub(rf"(\.entry {entry}\([^)]*\))", rf"\1\n.reqntid {sizes}", ptx)
    return ptx


def compile_to_ptx(text, target):
    """As NVIDIA's OpenCL would. clang 15 knows nothing after sm_86, so its PTX is relabelled."""
    # All GPUs between these take the same branches, and so share one compilation.
    sm = _facts(target).nvidia_sm
    alike = min(sm, 80)
    ptx = _clang(text.source.replace(f"#define NVIDIA_SM {sm}\n", f"#define NVIDIA_SM {alike}\n"))
    ptx = re.sub(
        r"\.target sm_80.*", f".target sm_{sm}", ptx.replace(".version 7.5", ".version 8.7")
    )
    return text.edited(ptx.encode())


def assemble(text, target, folder, for_cuda=False):
    """Returns ptxas's report."""
    facts = _facts(target)
    ptx = compile_to_ptx(text, facts)
    return assemble_ptx(translate(ptx, facts.nvidia_sm) if for_cuda else ptx, facts, folder)


def assemble_ptx(ptx, target, folder):
    (folder / "k.ptx").write_bytes(ptx)
    facts = _facts(target)
    arch = f"sm_{facts.nvidia_sm}{'a' * (b'sm_90a' in ptx)}"
    return _run(f"{_PTXAS[facts.cuda_version[0]]} -arch={arch} -v k.ptx -o k.cubin", folder).stderr


def _run(command, folder):
    done = subprocess.run(command.split(), cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done
