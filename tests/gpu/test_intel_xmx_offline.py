"""The XMX kernels, dispatched and compiled for Intel GPUs that are not here."""

import re

import attrs
import ocloc
import pytest
from attention_harness import CASES, problem
from matmul_harness import matmul
from xmx_harness import constants, layer

import dnnpy as dnn
from dnnpy import RUNTIME, Quant

GEMMS = {"dg2": "xmx8", "arl-h": "xmx8"} | dict.fromkeys(("pvc", "bmg", "lnl", "ptl"), "xmx16_2d")


def pretend(engine, device, **changes):
    return ocloc.pretend(engine, attrs.evolve(ocloc.ALL_GPUS[device], **changes))


@pytest.fixture(params=[*filter(ocloc.knows, GEMMS)])
def gpu(request, engine):
    """Each that the ocloc on PATH compiles for."""
    return pretend(engine, request.param)


def products(listing):
    """The height, width and the types of B and A of each dpas."""
    pattern = r"dpas\.8x(\d) \((\d+)\|M0\)\s+\S+\s+\S+\s+\S+:(\w+)\s+\S+:(\w+)"
    return [" ".join(found) for found in re.findall(pattern, listing)]


@pytest.mark.parametrize(("device", "impl"), GEMMS.items())
def test_a_gpu_gets_its_own_width_and_one_layout_for_every_m(engine, device, impl):
    layers = [layer(pretend(engine, device), "int4", m, 4096, 4096) for m in (1, 20, 4096, RUNTIME)]
    assert {pd.impl for pd in layers} == {f"intel:gemm:{impl}"}
    assert len({pd.args["weights"] for pd in layers}) == 1
    assert layer(pretend(engine, device), "half", 64, 64, 64, "xmx").impl == layers[0].impl
    assert int(constants(layers[0])["SPLITS"]) > 1
    assert constants(layers[2])["SPLITS"] == "1"


def test_a_driver_without_2d_loads_is_not_taken_for_a_narrow_gpu(engine):
    extensions = {name for name in ocloc.GPUS["pvc"].extensions if "2d" not in name}
    gpu = pretend(engine, "pvc", name="dg2", extensions=frozenset(extensions))
    assert layer(gpu, "half", 64, 64, 64, "xmx").impls == ["intel:gemm:xmx16"]


@pytest.mark.parametrize(
    ("device", "changes", "reason"),
    [
        ("tgllp", {}, "lacks cl_intel_subgroup_matrix_multiply_accumulate"),
        ("dg2", {"least_subgroup": 0}, "are 0 wide, not 8"),
        ("dg2", {"local_memory": 0}, "no tile fits"),
    ],
)
def test_devices_that_are_refused(engine, device, changes, reason):
    with pytest.raises(dnn.Unimplemented, match=reason):
        layer(pretend(engine, device, **changes), "half", 64, 64, 64, "xmx")


@pytest.mark.parametrize(
    ("types", "attr", "reason"),
    [
        ("f32:f16:f32", {}, "src is f32, which f16 cannot hold"),
        ("f16:bf16:f32", {}, "weights is bf16, which f16 cannot hold"),
        ("s8:s8:f32", {"scales": {"weights": Quant(3, (16, 1))}}, "not a multiple of 32"),
        ("u8:f16:f32", {"zero_points": {"src": Quant()}}, "src has zero points"),
        ("bf16:u8:f32", {"zero_points": {"weights": Quant(dtype="s8")}}, "less their zero points"),
    ],
)
def test_what_it_could_only_approximate_goes_to_another_kernel(engine, types, attr, reason):
    pd = dnn.MatmulDesc(pretend(engine, "dg2"), **matmul("64x64:64x64", types, ":any:", **attr))
    assert pd.impl == "intel:gemm:tiled"
    assert reason in pd.explain()


def test_few_rows_do_not_repay_a_copy_of_the_weights(engine):
    impls = [layer(pretend(engine, "dg2"), "half", m, 512, 512, tag="ba").impl for m in (8, 9)]
    assert ["xmx" in impl for impl in impls] == [False, True]


def test_attention_leaves_decoding_to_another_kernel(engine):
    gpu = pretend(engine, "bmg")
    impls = [dnn.AttentionDesc(gpu, **CASES[name]).impl for name in ("prefill", "decode")]
    assert impls == ["intel:sdpa:xmx16", "generic:sdpa:decode"]


@ocloc.needs_ocloc
@pytest.mark.parametrize(
    ("kind", "rows", "tag", "types"),
    [
        ("half", 1, "any", "hf hf"),
        ("half", 2048, "ab", "hf hf"),
        ("bf16", 2048, "ba", "bf bf"),
        ("int4", 4, "any", "hf hf"),
        ("int4", 32, "any", "hf hf"),
        ("int4", 2048, "any", "hf hf"),
        ("gated", 2048, "any", "bf bf"),
        ("nvfp4", 8, "any", "hf hf"),
        ("fp8", 2048, "any", "bf bf"),
        ("fp8 blocks", 2048, "any", "hf hf"),
        ("s8", 2048, "ba", "b b"),
        ("zero points", 2048, "any", "ub ub"),
        ("exact", 16, "any", "b ub"),
        ("w4a8", 2048, "any", "b b"),
    ],
)
@pytest.mark.sampled(4)
def test_the_gemm_compiles_to_dpas_without_spills(gpu, kind, rows, tag, types):
    pd, facts = layer(gpu, kind, rows, 4096, 4096, tag=tag), gpu._backend.facts
    listing, tile = ocloc.check_compiles_without_spills(pd), constants(pd)
    height, lanes = min(rows, 8), facts.least_subgroup
    volume = int(tile["ROWS"]) * int(tile["COLUMNS"]) * int(tile["STEP"])
    least = volume // (height * lanes * (16 if "f" in types else 32))
    assert products(listing).count(f"{height} {lanes} {types}") >= least
    assert "numGRF=256" in listing or rows <= 8
    if lanes == 16 and rows >= 8 and kind != "fp8 blocks":
        bits = 16 if "f" in types else 8
        weights = {"ab": ["d32t"], "ba": [f"d{bits}v"], "any": []}[tag]
        assert {f"d{bits}", *weights} <= set(re.findall(r"load_block2d\.ugm\.(\w+)", listing))


@ocloc.needs_ocloc
def test_the_gemm_compiles_without_2d_loads_too(gpu):
    lanes = gpu._backend.facts.least_subgroup
    listing = ocloc.check_compiles_without_spills(
        layer(gpu, "int4", 999, 4099, 1001, f"xmx{lanes}")
    )
    assert f"8 {lanes} hf hf" in products(listing)
    assert "block2d" not in listing


@ocloc.needs_ocloc
@pytest.mark.parametrize(
    "arguments",
    [
        problem(2048, 2048, (32, 8), 64, "f16", causal=True),
        problem(2048, 2048, (32, 8), 128, "bf16", page=16, ragged=True, lengths=True, causal=True),
        problem(2048, 2048, (8, 4), 256, "bf16", mask=("bqk", "bf16")),
        CASES["everything"],
    ],
)
@pytest.mark.sampled(4)
def test_attention_compiles_to_dpas_without_spills(gpu, arguments):
    pd, lanes = dnn.AttentionDesc(gpu, **arguments), gpu._backend.facts.least_subgroup
    half = {"f16": "hf", "bf16": "bf"}[arguments["query"].dtype]
    tile = constants(pd)
    least = int(tile["TILE_KEYS"]) // 8 + int(tile["TILE_KEYS"]) * int(tile["OWN_COLUMNS"]) // 128
    listing = ocloc.check_compiles_without_spills(pd)
    assert products(listing).count(f"8 {lanes} {half} {half}") >= least
