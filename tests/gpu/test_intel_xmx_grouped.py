"""The grouped matmul on the XMX gemm: emulated on Intel's CPU runtime, and compiled for GPUs."""

import numpy as np
import ocloc
import pytest
from grouped_harness import CASES, check_grouped, grouped, run_grouped
from harness import random_arguments
from xmx_harness import constants, emulator, no_breach  # noqa: F401

import dnnpy as dnn
from dnnpy import RUNTIME, MemoryDesc


@pytest.mark.parametrize(
    ("name", "impl", "units", "src_load"),
    [
        ("u4, few rows", "xmx8", 512, "K_RUNS"),
        ("u4, few rows", "xmx16_2d", 1, "K_RUNS_2D"),
        ("u4 gated", "xmx8", 1, "COPIED"),
        ("u4 gated", "xmx16_2d", 512, "K_RUNS_2D"),
        ("bf16 gated, few rows", "xmx16", 1, "COPIED"),
        ("f16 with post-ops", "xmx16", 1, "COPIED"),
        ("int8", "xmx16_2d", 1, "K_RUNS_2D"),
        ("many experts", "xmx16", 1, "K_RUNS"),
    ],
)
def test_every_load_of_src_with_any_offsets(engine, stream, rng, name, impl, units, src_load):
    problem, sizes = CASES[name]
    pd = dnn.GroupedMatmulDesc(emulator(engine, units), **problem, impl=impl)
    assert constants(pd)["SRC_LOAD"] == src_load
    check_grouped(pd, stream, rng, sizes)
    low, high, m = -(2**31), 2**31 - 1, problem["src"].dims[0]
    values = random_arguments(rng, pd.args)
    for offsets in ([high], [low], [m, 0], [3, -1, high, low, 5, m + 1, 2]):
        values["offsets"] = np.resize(offsets, len(sizes))
        assert np.isfinite(run_grouped(pd, stream, values)).all()


def test_groups_that_start_within_a_fragment_need_more_tiles(engine, stream, rng):
    problem = grouped(RUNTIME, 12, 40, 16)
    pd = dnn.GroupedMatmulDesc(emulator(engine), **problem, impl="xmx16")
    for sizes in ([7, *[8] * 11], [3, *[4] * 11], [1, 2] * 6):
        m = sum(sizes)
        descs = {"src": MemoryDesc((m, 40), "f16"), "dst": MemoryDesc((m, 16), "f16")}
        check_grouped(pd, stream, rng, sizes, descs)


@ocloc.needs_ocloc
@pytest.mark.parametrize("device", ["dg2", "pvc"])
@pytest.mark.parametrize("rows", [128, 32768])
def test_it_compiles_to_dpas_without_spills(engine, device, rows):
    problem = grouped(rows, 128, 2048, 768, "f16:u4:f16", group=128)
    pd = dnn.GroupedMatmulDesc(ocloc.pretend(engine, ocloc.ALL_GPUS[device]), **problem)
    assert pd.impl.startswith("intel:gemm:xmx")
    assert "dpas" in ocloc.check_compiles_without_spills(pd)
