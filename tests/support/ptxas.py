"""Compiles NVIDIA kernels with no GPU: clang makes PTX, and ptxas assembles it."""

import re
import shutil
import subprocess
from pathlib import Path

from dnnpy._core.device_facts import DeviceFacts
from dnnpy._runtime.cuda.ptx import translate
from dnnpy.primitives.base.dispatch import Policy
from dnnpy.primitives.base.lowering import Lowering
from dnnpy.primitives.base.plan import plan
from dnnpy.primitives.gemm import GEMM, gemm_work
from dnnpy.primitives.matmul import matmul_views

_LIBCLC = Path("/usr/lib/clc/nvptx64--nvidiacl.bc")
IS_AVAILABLE = bool(shutil.which("clang-15") and shutil.which("ptxas") and _LIBCLC.exists())


def nvidia_facts(sm):
    units = {80: 108, 89: 128, 90: 132}[sm]
    return DeviceFacts(
        name=f"sm_{sm}", kind="gpu", compute_units=units, max_work_group=1024,
        local_memory=49152, nvidia_sm=sm,
    )  # fmt: skip


def lower(sm, attr, impl=None, **descs):
    [(_, problem)] = gemm_work(matmul_views(descs, attr), attr)
    return Lowering(GEMM, problem, Policy(nvidia_facts(sm), impl))


def programs(lowering):
    steps = plan(lowering.selection.ranked[0], lowering.folded, lowering.policy.facts)
    return [step.launch.text for step in steps]


def assemble(text, sm, folder, for_cuda=False):
    """Returns ptxas's report. clang 15 knows no sm_90, so the PTX is relabelled."""
    (folder / "k.cl").write_text(text.source)
    _run(
        "clang-15 -x cl -cl-std=CL1.2 -target nvptx64--nvidiacl -march=sm_80 -O3 -S k.cl -o k.ptx "
        "-Werror=pedantic -Wno-gnu-empty-initializer -Xclang -target-feature -Xclang +ptx75 "
        f"-Xclang -mlink-builtin-bitcode -Xclang {_LIBCLC}",
        folder,
    )
    ptx = (folder / "k.ptx").read_text().replace(".version 7.5", ".version 8.5")
    ptx = re.sub(r"\.target sm_80.*", f".target sm_{sm}", ptx)
    if size := re.search(r"reqd_work_group_size\((.+), 1, 1\)", _preprocessed(folder)):
        threads = eval(size[1], {})
        ptx = re.sub(r"(\.entry [^)]*\))", rf"\1\n.reqntid {threads}, 1, 1", ptx)
    edited = text.edited(ptx.encode())
    return assemble_ptx(translate(edited, sm) if for_cuda else edited, sm, folder)


def assemble_ptx(ptx, sm, folder):
    (folder / "k.ptx").write_bytes(ptx)
    return _run(f"ptxas -arch=sm_{sm}{'a' * (b'sm_90a' in ptx)} -v k.ptx -o k.cubin", folder)


def _preprocessed(folder):
    return _run("clang-15 -x cl -cl-no-stdinc -E k.cl", folder)


def _run(command, folder):
    done = subprocess.run(command.split(), cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr
