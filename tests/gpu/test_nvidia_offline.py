"""What can be known of the NVIDIA kernels with no GPU: dispatch, and that they assemble."""

import re

import ptxas
import pytest
from nvidia_cases import CASES, dense, quantized

from dnnpy import RUNTIME
from dnnpy.gpu.nvidia.gemm import decode_tiles, tiles
from dnnpy.gpu.nvidia.gemm.operands import choose_operands


def chosen(sm, problem):
    return ptxas.lower(sm, **problem).impl.removeprefix("nvidia:gemm:")


def wgmma_program(lowering, tile):
    problem, facts = lowering.folded, lowering.policy.facts
    operands = choose_operands(problem, facts, has_fp8=True)
    shape = tiles.Shape(*tile[:3], per_kilobyte=1, finish=1, join=1)
    return lowering.selection.ranked[0].gemm_launch(problem, facts, operands, tile, shape).text


@pytest.mark.parametrize(("sm", "tiled"), [(80, "mma"), (89, "mma"), (90, "wgmma")])
def test_few_tokens_decode_and_more_take_tiles(sm, tiled):
    picks = [chosen(sm, quantized(m, 8192, 28672)) for m in (1, 16, 32, 4096)]
    assert picks == ["mma_decode", "mma_decode", tiled, tiled]


@pytest.mark.parametrize("sm", [80, 89])
def test_decode_ends_at_16_tokens_before_hopper(sm):
    assert [chosen(sm, quantized(m, 4096, 4096)) for m in (16, 17)] == ["mma_decode", "mma"]


def test_smaller_layers_decode_more_tokens_on_hopper():
    assert [chosen(90, quantized(m, 4096, 4096)) for m in (32, 256)] == ["mma_decode", "wgmma"]
    assert chosen(90, quantized(128, 4096, 1024)) == "mma_decode"
    explanation = "\n".join(ptxas.lower(90, **quantized(256, 4096, 4096)).explanation())
    assert "M=256 is too many tokens for weights of 4096 x 4096" in explanation


@pytest.mark.parametrize("sm", [80, 90])
@pytest.mark.parametrize("m", [1, 13, 24, 32, 100, 5000])
def test_every_decode_tile_fits_the_device(sm, m):
    """The parts of a split K wait for each other, and slices of several warps need a barrier."""
    for n in (8, 1000, 4096, 5120, 14336, 18944, 33000, 128256):
        lowering = ptxas.lower(sm, **quantized(m, 4096, n), impl="mma_decode")
        facts = lowering.policy.facts
        for tile in decode_tiles.ranked(lowering.folded, facts):
            assert 32 <= tile.threads * tile.resident <= 1024
            assert tile.strips == 1 or tile.slices <= 15
            if tile.splits > 1:
                assert tile.groups(1, m, n) <= tile.resident * facts.compute_units


@pytest.mark.parametrize("sm", [80, 90])
@pytest.mark.parametrize("name", CASES)
def test_every_case_stays_on_tensor_cores(name, sm):
    assert chosen(sm, CASES[name]) in ("mma_decode", "mma", "wgmma")


def test_every_m_shares_one_weight_layout():
    lowerings = [ptxas.lower(90, **quantized(m, 512, 256)) for m in (1, 64, 4096, RUNTIME)]
    assert len({lowering.problem.weights.desc for lowering in lowerings}) == 1


@pytest.mark.parametrize("impl", ["mma_decode", "mma", "wgmma"])
def test_a_glu_takes_no_launch_of_its_own(impl):
    assert len(ptxas.programs(ptxas.lower(90, **CASES["u4 gated prompt"], impl=impl))) == 1


def test_f32_is_not_rounded_to_tf32_unasked():
    explanation = "\n".join(ptxas.lower(90, **dense(256, 256, 256, "f32:f32:f32")).explanation())
    assert "fpmath='strict' does not allow tf32" in explanation
    assert "chose generic:" in explanation


@pytest.mark.parametrize(
    ("accumulation", "operands", "promotes"),
    [("strict", "f16", 0), ("relaxed", "e4m3", 1), ("any", "e4m3", 0)],
)
def test_fp8_tensor_cores_need_relaxed_accumulation(accumulation, operands, promotes):
    problem = dense(256, 256, 256, "f8_e4m3:f8_e4m3:f32", accumulation=accumulation)
    source = ptxas.programs(ptxas.lower(90, **problem))[-1].source
    assert f".f32.{operands}.{operands} " in source
    assert f"#define PROMOTES {promotes}" in source


@pytest.mark.parametrize("resident", [1, 7, 132])
def test_all_parts_of_split_tiles_run_at_once(resident):
    """They wait for each other, so more of them than the device holds would never finish."""
    tile = tiles.Tile(64, 128, 128, 8)
    for n in range(128, 128 * 300, 128):
        schedule = tile.schedule(1, 64, n, 2**15, resident)
        assert schedule.split_count <= resident
        assert schedule.whole_tiles + schedule.split_tiles == n // 128


@pytest.mark.parametrize(
    ("m", "k", "splits"),
    [(1100, 4096, True), (2100, 4096, True), (4096, 4096, False), (2100, 1024, False)],
)
def test_each_call_of_a_runtime_m_splits_k_where_that_pays(m, k, splits):
    lowering = ptxas.lower(90, **quantized(RUNTIME, k, 4096, tag="any"), impl="wgmma")
    variant, actual = lowering.route(ptxas.lower(90, **quantized(m, k, 4096, tag="any")).problem)
    [launch] = lowering.selection.ranked[0].launches(variant, lowering.policy.facts)
    assert bool(launch.scratch["partial"](actual)) == splits


@pytest.mark.parametrize(("m", "height"), [(520, 136), (560, 144)])
def test_a_tile_is_no_higher_than_m_needs(m, height):
    [text] = ptxas.programs(ptxas.lower(90, **quantized(m, 4096, 4096, tag="any")))
    assert f"#define TILE_M {height}\n" in text.source


@pytest.mark.parametrize("group", [32, 128])
@pytest.mark.parametrize("weights", ["u4", "u8"])
def test_every_wgmma_tile_has_a_stage_for_each_warp_that_prepares_scales(weights, group):
    lowering = ptxas.lower(90, **quantized(270, 2200, 300, "f16", weights, group), impl="wgmma")
    for tile in lowering.selection.ranked[0].candidates(lowering.folded, lowering.policy.facts):
        source = wgmma_program(lowering, tile).source
        assert int(re.search(r"#define STAGES \(?(\d+)", source)[1]) >= 3, tile


ASSEMBLED = [
    (80, "mma_decode", "u4 fused"),
    (90, "mma_decode", "u8 bf16"),
    (90, "mma_decode", "s4 symmetric"),
    (89, "mma_decode", "mxfp4"),
    (80, "mma_decode", "bf16 few tokens"),
    (80, "mma", "u4 ragged prompt"),
    (80, "mma", "f16 all transposed"),
    (89, "mma", "s8 scaled"),
    (80, "mma", "tf32"),
    (90, "wgmma", "u4 many tiles"),
    (90, "wgmma", "s8"),
    (90, "wgmma", "f16 narrow operands"),
    (90, "wgmma", "f16 many tiles"),
    (90, "wgmma", "s8 exact"),
    (90, "wgmma", "mxfp8"),
    (90, "mma_decode", "u4 gated"),
    (80, "mma_decode", "u4 gated ragged"),
    (80, "mma", "f16 gated"),
    (90, "wgmma", "u4 gated prompt"),
    (90, "wgmma", "s8 gated ragged"),
    (90, "mma_decode", "q4_k"),
    (80, "mma_decode", "nvfp4"),
    (89, "mma", "nf4 prompt"),
    (90, "wgmma", "q4_k prompt"),
    (90, "wgmma", "e4m3 weights, bf16"),
]


@pytest.mark.skipif(not ptxas.IS_AVAILABLE, reason="needs clang-15, libclc-15 and ptxas")
@pytest.mark.sampled(6)
@pytest.mark.parametrize(("sm", "impl", "name"), ASSEMBLED)
def test_assembles_without_spills(sm, impl, name, tmp_path):
    for text in ptxas.programs(ptxas.lower(sm, **CASES[name], impl=impl)):
        report = ptxas.assemble(text, sm, tmp_path, for_cuda=True)
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report
        assert "serialized" not in report


@pytest.mark.skipif(not ptxas.IS_AVAILABLE, reason="needs clang-15, libclc-15 and ptxas")
def test_a_ring_of_many_small_stages_fits_shared_memory(tmp_path):
    """Ten stages of this tile, and the staging area, would take exactly 226 KB."""
    lowering = ptxas.lower(90, **quantized(64, 4096, 4096), impl="wgmma")
    text = wgmma_program(lowering, tiles.Tile(64, 64, 256, 1))
    declared = int(re.search(r"(\d+) bytes smem", ptxas.assemble(text, 90, tmp_path))[1])
    assert 200 * 1024 < declared <= 226 * 1024
