"""Dispatches for Intel GPUs that are not here, and compiles for them with Intel's ocloc."""

import copy
import functools
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from dnnpy._core.device_facts import DeviceFacts
from dnnpy.primitives.base.plan import plan

needs_ocloc = pytest.mark.skipif(not shutil.which("ocloc"), reason="ocloc is not installed")

_EXTENSIONS = {
    "cl_intel_required_subgroup_size",
    "cl_intel_subgroup_local_block_io",
    "cl_intel_subgroups",
    "cl_intel_subgroups_char",
    "cl_intel_subgroups_short",
    "cl_khr_fp16",
}
_XMX = "cl_intel_subgroup_matrix_multiply_accumulate"
_BLOCK_2D = "cl_intel_subgroup_2d_block_io"
ALL_GPUS = {
    name: DeviceFacts(
        name=name,
        kind="gpu",
        platform="Intel(R) OpenCL Graphics",
        compute_units=units,
        max_work_group=work_group,
        local_memory=local_kb * 1024,
        extensions=frozenset({*_EXTENSIONS, *more}),
        least_subgroup=lanes,
    )
    for name, units, work_group, local_kb, lanes, more in (
        ("tgllp", 96, 512, 64, 8, ()),
        ("dg2", 512, 1024, 64, 8, (_XMX, "cl_intel_subgroup_split_matrix_multiply_accumulate")),
        ("pvc", 1024, 1024, 128, 16, (_XMX, _BLOCK_2D, "cl_khr_fp64")),
        ("arl-h", 128, 1024, 64, 8, (_XMX,)),
        ("bmg", 160, 1024, 128, 16, (_XMX, _BLOCK_2D, "cl_khr_fp64")),
        ("lnl", 64, 1024, 64, 16, (_XMX, _BLOCK_2D, "cl_khr_fp64")),
        ("ptl", 96, 1024, 64, 16, (_XMX, _BLOCK_2D, "cl_khr_fp64")),
    )
}
GPUS = {name: ALL_GPUS[name] for name in ("tgllp", "dg2", "pvc")}
"""Those that Debian 12's ocloc knows."""


@functools.cache
def knows(device):
    if device in GPUS or not shutil.which("ocloc"):
        return device in GPUS
    return subprocess.run(["ocloc", "ids", device], capture_output=True).returncode == 0


def _for_old_ocloc(source, options):
    """It hides some extensions, and has the 2D loads only under the compiler's own names."""
    if knows("bmg") or "matrix_mad" not in source:
        return source, options
    hidden = (_XMX, "cl_intel_bfloat16_conversions", "cl_intel_subgroup_local_block_io")
    names = Path(__file__).with_name("old_block_2d.h").read_text(encoding="utf-8")
    return names + source, (*options, *(f"-D{extension}" for extension in hidden))


def pretend(engine, facts):
    """An engine whose descriptors dispatch for `facts`. Do not call their `create()`."""
    other = copy.copy(engine)
    other._backend = copy.copy(engine._backend)
    other._backend.facts = facts
    return other


def program_texts(pd):
    """The distinct programs that `pd.create()` would build."""
    texts = {}
    for lowering in pd._state.lowerings:
        for variant in lowering.folded.variants():
            steps = plan(lowering.select(variant).ranked[0], variant, pd.engine._backend.facts)
            texts.update(dict.fromkeys(step.launch.text for step in steps))
    return list(texts)


def assembly(source, device, options=()):
    """The instructions that Intel's compiler makes of a program, which must build."""
    source, options = _for_old_ocloc(source, options)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cl").write_text(source, encoding="utf-8")
        command = ["ocloc", "compile", "-file", "kernel.cl", "-device", device]
        command += ["-options", " ".join(options)]
        dumping = {**os.environ, "IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": folder}
        done = subprocess.run(command, cwd=folder, env=dumping, capture_output=True, text=True)
        assert done.returncode == 0, f"ocloc failed for {device}:\n{done.stdout}{done.stderr}"
        listings = [path.read_text(encoding="utf-8") for path in Path(folder).glob("*.asm")]
    assert listings, "ocloc left no assembly"
    return "\n".join(listings)


def spilled_bytes(listing):
    """ocloc's log warns of large spills only; the assembly tells of all."""
    return sum(map(int, re.findall(r"^//\.spill size (\d+)", listing, re.MULTILINE)))


def check_compiles_without_spills(pd):
    """`pd` was made on `pretend(engine, GPUS[name])`. Returns its last program's assembly."""
    texts = program_texts(pd)
    assert texts
    for text in texts:
        listing = assembly(text.source, pd.engine._backend.facts.name, text.options)
        spilled = spilled_bytes(listing)
        assert not spilled, f"{pd} spills {spilled} bytes on {pd.engine._backend.facts.name}"
    return listing
