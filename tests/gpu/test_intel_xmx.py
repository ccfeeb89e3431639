"""The XMX gemm, run with its built-ins emulated on Intel's CPU runtime."""

from random import Random

import numpy as np
import ocloc
import pytest
from fc_harness import check_fc
from harness import check_matmul, execute, random_arguments, rounded
from hypothesis import given, note
from matmul_harness import SEEDS, matmul, run, unshrunk
from xmx_harness import BREACH, constants, emulator, layer, no_breach, random_forced_matmul  # noqa: F401

import dnnpy as dnn
from dnnpy import RUNTIME, MemoryDesc, Quant
from dnnpy.gpu.intel.gemm import xmx_operands

IMPLS = ("xmx8", "xmx16", "xmx16_2d")


@pytest.mark.parametrize(
    ("kind", "impl", "shape", "tag", "units", "loads"),
    [
        ("half", "xmx16", (1, 1061, 33), "any", 512, "COPIED PACKED"),
        ("half", "xmx16_2d", (300, 72, 70), "ab", 1, "K_RUNS_2D K_RUNS_2D"),
        ("bf16", "xmx16_2d", (70, 136, 72), "ba", 1, "K_RUNS_2D N_RUNS_2D"),
        ("bf16", "xmx8", (1100, 37, 150), "ba", 1, "COPIED COPIED"),
        ("int4", "xmx8", (3, 1024, 40), "any", 512, "K_RUNS PACKED"),
        ("int4", "xmx16_2d", (130, 328, 72), "any", 1, "K_RUNS_2D PACKED"),
        ("int4", "xmx16", (1, 256, 19), "ab", 1, "K_RUNS K_RUNS"),
        ("gated", "xmx8", (70, 150, 44), "ba", 1, "COPIED COPIED"),
        ("nvfp4", "xmx16", (16, 272, 40), "any", 512, "K_RUNS PACKED"),
        ("fp8", "xmx16_2d", (8, 264, 144), "ba", 16, "K_RUNS_2D N_RUNS_2D"),
        ("fp8 blocks", "xmx8", (40, 320, 24), "ab", 512, "COPIED K_RUNS"),
        ("u8 weights", "xmx16", (13, 70, 20), "any", 1, "COPIED PACKED"),
        ("s8", "xmx16_2d", (70, 144, 144), "ba", 1, "K_RUNS_2D N_RUNS_2D"),
        ("exact", "xmx8", (5, 531, 43), "any", 512, "COPIED PACKED"),
        ("zero points", "xmx16_2d", (40, 528, 40), "ab", 512, "K_RUNS_2D K_RUNS_2D"),
        ("w4a8", "xmx16_2d", (16, 400, 40), "any", 1, "K_RUNS_2D PACKED"),
        ("integer groups", "xmx8", (1, 288, 40), "ab", 512, "K_RUNS K_RUNS"),
        ("reductions", "xmx16", (4, 320, 20), "any", 512, "K_RUNS PACKED"),
    ],
)
@pytest.mark.sampled(4)
def test_types_loads_and_splits(engine, stream, rng, kind, impl, shape, tag, units, loads):
    pd = layer(emulator(engine, units), kind, *shape, impl, tag)
    assert "{SRC_LOAD} {WEIGHTS_LOAD}".format(**constants(pd)) == loads
    check_fc(pd, stream, rng)


@pytest.mark.parametrize("impl", IMPLS)
@unshrunk(4)
@given(seed=SEEDS)
def test_any_problem_equals_float64(engine, stream, impl, seed):
    random = Random(f"{impl}{seed}")
    pd, _ = random_forced_matmul(random, emulator(engine, random.choice((1, 16, 512))), impl)
    note(f"{pd.args} {pd.attr}")
    check_matmul(pd, stream, np.random.default_rng(seed), misalign=random.choice((0, 0, 1, 48)))


@unshrunk(1)
@given(seed=SEEDS)
def test_runtime_extents_and_strides_change_no_result(engine, stream, seed):
    random = Random(seed)
    pd, descs = random_forced_matmul(random, emulator(engine), "xmx16_2d", at_runtime=True)
    note(f"{descs} {pd.attr}")
    check_matmul(pd, stream, np.random.default_rng(seed), descs)


def test_one_copy_of_the_weights_serves_every_m(engine, stream, rng):
    pd = layer(emulator(engine), "int4", RUNTIME, 128, 24, "xmx")
    pd.create()
    built = engine.programs_built
    for rows in (1, 2, 7, 9, 31, 33, 300):
        src, dst = MemoryDesc((rows, 128), "f16"), MemoryDesc((rows, 24), "f16")
        check_fc(pd, stream, rng, {"src": src, "dst": dst})
    assert engine.programs_built == built


@pytest.mark.parametrize("tag", ["abc", "acb"])
def test_2d_loads_take_matrices_that_do_not_start_on_64_bytes(engine, stream, rng, tag):
    """With rows of 144 bytes, the batches start 16 or 32 bytes further on each time."""
    problem = matmul("4x37x72:4x72x72", "f16:f16:f32", f":{tag}:")
    problem["weights"] = MemoryDesc((4, 73, 80), "f16", tag).submemory((4, 72, 72), (0, 0, 8))
    if tag == "acb":
        problem["weights"] = MemoryDesc((4, 72, 74), "f16", tag).submemory((4, 72, 72), (0, 0, 1))
    pd = dnn.MatmulDesc(emulator(engine), **problem, impl="xmx16_2d")
    assert all(constants(pd)[name].endswith("2D") for name in ("SRC_LOAD", "WEIGHTS_LOAD"))
    for misalign in (0, 8, 16, 24):
        check_matmul(pd, stream, rng, misalign=misalign)


@pytest.mark.parametrize(
    ("check", "impl", "inputs", "rule"),
    [
        ("_is_surface", "xmx16_2d", 68, "a surface's pitch"),
        ("_is_surface", "xmx16_2d", 24, "a surface's width"),
        ("_has_runs", "xmx16", 63, "a block read is misaligned"),
    ],
)
def test_the_emulation_reports_a_broken_rule(
    engine, stream, rng, monkeypatch, capfd, check, impl, inputs, rule
):
    monkeypatch.setattr(xmx_operands, check, lambda *_: True)
    pd = layer(emulator(engine, 3), "half", 8, inputs, 16, impl)
    assert np.isnan(execute(pd, stream, random_arguments(rng, pd.args))["dst"]).any()
    assert f"{BREACH}: {rule}" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("src", "weights"),
    [("bf16", "s4"), ("f16", "f4_e2m1"), ("bf16", "s8"), ("bf16", "f8_e4m3"), ("f16", "f8_e5m2")],
)
def test_every_code_decodes_exactly_in_every_place(engine, stream, src, weights):
    dtype = dnn.DType(weights)
    with np.errstate(invalid="ignore"):
        codes = np.arange(1 << dtype.bits, dtype=np.uint8).view(dtype.numpy).astype(np.float64)
    # Column 8c + p has code c at k = p, and zeros elsewhere.
    values = np.where(np.tile(np.eye(8), len(codes)), codes.repeat(8), 0)
    problem = matmul(f"1x8:8x{values.shape[1]}", f"{src}:{weights}:f32", ":any:")
    pd = dnn.MatmulDesc(emulator(engine), **problem, impl="xmx8")
    result = run(pd, stream, src=np.arange(1, 9), weights=values)["dst"]
    np.testing.assert_array_equal(result[0], rounded(np.outer(codes, range(1, 9)), "f32").ravel())


def test_precomputed_reductions_are_used_once(engine, stream):
    attr = {
        "zero_points": {"weights": Quant(dtype="s8")},
        "precomputed_reductions": {"src": Quant(3, (1, 512), "s32")},
    }
    problem = matmul("1x512:512x8", "u8:s8:s32", ":any:", **attr)
    pd = dnn.MatmulDesc(emulator(engine, 512), **problem, impl="xmx8")
    assert constants(pd)["SPLITS"] == "4"
    result = run(pd, stream, src=1, weights=3, weights_zero_points=2, src_reductions=100)
    assert (result["dst"] == 512 * 3 - 2 * 100).all()


def test_emulation_is_never_chosen_unasked(engine):
    cpu = emulator(engine)
    for impl in (None, "intel"):
        assert not any("xmx" in name for name in layer(cpu, "half", 64, 64, 64, impl).impls)
    (text,) = ocloc.program_texts(layer(cpu, "half", 64, 64, 64, "xmx"))
    assert "#define EMULATED 1" in text.source


def test_the_least_sub_group_is_queried(engine):
    assert emulator(engine)._backend.facts.least_subgroup == 4
