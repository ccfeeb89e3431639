"""The values of the NVIDIA gemm kernels, on a real GPU or a simulated one; see conftest.py."""

import warnings

import attrs
import numpy as np
import pytest
from convolution_harness import LAYERS, check_convolution
from grouped_harness import CASES as GROUPED
from grouped_harness import check_grouped
from harness import check_matmul, dequantized, execute, random_arguments
from nvidia_cases import (
    CASES,
    PACKED,
    blocks,
    dense,
    fp8_blocks,
    fused,
    gated,
    quantized,
    suits_turing,
    w4a8,
)

import dnnpy as dnn
from dnnpy._core.frozen_map import FrozenMap
from dnnpy._runtime.memory import memory_over
from dnnpy.gpu.nvidia import limits


@pytest.fixture
def setup():
    return "sm_90"


def describe(stream, problem, impl):
    if impl == "wgmma" and not limits.has_wgmma(stream.engine._backend.facts):
        pytest.skip("needs Hopper, and under OpenCL its driver 580")
    return dnn.MatmulDesc(stream.engine, **problem, impl=impl)


def with_each_tile(engine, monkeypatch, make):
    lowering = make()._state.lowerings[0]
    kernel, facts = lowering.selection.ranked[0], engine._backend.facts
    for tile in kernel.candidates(lowering.folded, facts):
        tuning = FrozenMap({kernel.tuning_key(lowering.folded): tuple(tile)})
        monkeypatch.setattr(engine._backend, "facts", attrs.evolve(facts, tuning=tuning))
        assert kernel.tile(lowering.folded, engine._backend.facts) == tile
        yield make()


def on(setups, names):
    """Turing's tensor cores multiply neither bf16 nor tf32."""
    return [
        (setup, name)
        for setup in setups.split()
        for name in names
        if setup != "sm_75" or suits_turing(CASES[name])
    ]


@pytest.mark.sampled(16)
@pytest.mark.parametrize(
    ("setup", "name"), on("sm_75 sm_86 sm_90", [*PACKED, "bf16 few tokens", "f16 K innermost"])
)
def test_decode(nvidia, rng, name):
    check_matmul(describe(nvidia, CASES[name], "mma_decode"), nvidia, rng)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("setup", ["sm_89"])
@pytest.mark.parametrize("dims", [(1, 4096, 256), (13, 400, 267)])
def test_decode_takes_fp8_tokens(nvidia, rng, dims):
    check_matmul(describe(nvidia, fp8_blocks(*dims), "mma_decode"), nvidia, rng)


@pytest.mark.sampled(20)
@pytest.mark.parametrize(("setup", "name"), on("sm_75 sm_80-opencl sm_89", CASES))
def test_mma(nvidia, rng, name):
    check_matmul(describe(nvidia, CASES[name], "mma"), nvidia, rng)


@pytest.mark.sampled(10)
@pytest.mark.parametrize(
    ("setup", "name"),
    on("sm_90", CASES) + on("sm_90-cuda12.4 sm_90-cuda12.8", ["u4 fused prompt", "f16 fused"]),
)
def test_wgmma(nvidia, rng, name):
    check_matmul(describe(nvidia, CASES[name], "wgmma"), nvidia, rng)


@pytest.mark.sampled(12)
@pytest.mark.parametrize("setup", ["sm_75", "sm_80", "sm_90"])
@pytest.mark.parametrize("name", LAYERS)
def test_convolution(nvidia, rng, name):
    kind, arguments = LAYERS[name]
    impls = [impl for impl in kind(nvidia.engine, **arguments).impls if "nvidia" in impl]
    assert impls
    for impl in impls:
        check_convolution(kind(nvidia.engine, **arguments, impl=impl), nvidia, rng, arguments)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["stem", "odd groups of s8 weights"])
def test_padded_images_of_any_number(nvidia, rng, name):
    kind, arguments = LAYERS[name]

    def with_images(count):
        descs = {name: arguments[name] for name in ("src", "dst")}
        return {n: dnn.MemoryDesc((count, *d.dims[1:]), d.dtype) for n, d in descs.items()}

    pd = kind(nvidia.engine, **arguments | with_images(dnn.RUNTIME), impl="mma")
    for count in (1, 5):
        check_convolution(pd, nvidia, rng, arguments, with_images(count))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["3x3", "long K"])
def test_every_tile_of_a_convolution(nvidia, rng, monkeypatch, name):
    kind, arguments = LAYERS[name]
    for pd in with_each_tile(nvidia.engine, monkeypatch, lambda: kind(nvidia.engine, **arguments)):
        check_convolution(pd, nvidia, rng, arguments)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("setup", ["sm_75", "sm_90"])
@pytest.mark.parametrize("name", ["u4, few rows", "f16 with post-ops", "int8", "many experts"])
def test_grouped(nvidia, rng, name):
    problem, sizes = GROUPED[name]
    pd = dnn.GroupedMatmulDesc(nvidia.engine, **problem)
    assert pd.impl.startswith("nvidia")
    check_grouped(pd, nvidia, rng, sizes)


@pytest.mark.sampled(25)
@pytest.mark.parametrize("name", [*CASES, *LAYERS])
def test_the_first_use_check_passes_a_right_kernel(nvidia, monkeypatch, name):
    kind, arguments = LAYERS.get(name) or (dnn.MatmulDesc, CASES[name])
    unchecked = kind(nvidia.engine, **arguments).impl
    monkeypatch.setenv("DNNPY_CHECK_KERNELS", "all")
    with warnings.catch_warnings(action="error", category=dnn.KernelCheckWarning):
        assert kind(nvidia.engine, **arguments).impl == unchecked


@pytest.mark.sampled(15)
@pytest.mark.parametrize(
    ("impl", "problem"),
    [
        ("mma_decode", quantized(3, 4200, 100)),
        ("mma_decode", quantized(11, 4200, 100, "bf16")),
        ("mma_decode", quantized(13, 4232, 100, weights="u8", group=32)),
        ("mma_decode", quantized(5, 2200, 5000, tag="any")),
        ("mma_decode", quantized(16, 2200, 9000, tag="any")),
        ("mma_decode", quantized(21, 1096, 3700, "bf16", zero="bf16", group=32)),
        ("mma_decode", quantized(27, 1096, 5000, tag="any", **fused(27, 5000))),
        ("mma_decode", quantized(77, 1096, 1500, weights="s8", group=64, zero=None)),
        ("mma_decode", quantized(12, 600, 35000)),
        ("mma_decode", dense(9, 2200, 300, tags=(None, "ba", None))),
        ("mma_decode", gated(quantized(5, 2200, 5004, tag="any"))),
        ("mma_decode", gated(quantized(27, 2200, 320, tag="any"))),
        ("mma_decode", blocks(29, 2320, 300, "f16", "nvfp4")),
        ("mma_decode", blocks(13, 2304, 300, "bf16", "q2_k")),
        ("mma_decode", blocks(27, 1280, 300, "f16", "q6_k")),
        ("mma_decode", blocks(13, 1280, 300, "bf16", "nf4")),
        ("mma_decode", blocks(13, 1280, 300, "f16", "q4_k")),
        ("wgmma", blocks(270, 768, 304, "bf16", "q2_k")),
        ("mma", gated(quantized(150, 2200, 304))),
        ("wgmma", gated(quantized(270, 2200, 304, tag="any"))),
        ("wgmma", gated(dense(150, 2200, 300))),
        ("mma", quantized(150, 2200, 300)),
        ("mma", w4a8(150, 2176, 300)),
        ("wgmma", w4a8(150, 2176, 300, token_group=128)),
        ("mma_decode", w4a8(11, 2176, 300, group=64)),
        ("mma", dense(150, 2200, 296)),
        ("mma", quantized(150, 520, 296)),
        ("wgmma", quantized(270, 2200, 300)),
        ("wgmma", quantized(270, 520, 296)),
        ("wgmma", quantized(270, 2200, 300, "bf16", "u8", group=32, scale="f32")),
        ("wgmma", dense(150, 2200, 296)),
        ("wgmma", dense(152, 2200, 301, tags=("ba", "ba", None))),
        ("wgmma", quantized(333, 1100, 320, tag="any", **fused(333, 320))),
        ("wgmma", dense(270, 520, 600, post_ops=fused(270, 600)["post_ops"])),
    ],
)
def test_every_tile_that_the_tuner_may_choose(nvidia, rng, monkeypatch, impl, problem):
    for pd in with_each_tile(nvidia.engine, monkeypatch, lambda: describe(nvidia, problem, impl)):
        check_matmul(pd, nvidia, rng)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("setup", ["sm_75", "sm_80-opencl"])
@pytest.mark.parametrize(
    "problem",
    [quantized(150, 256, 300), w4a8(150, 256, 300), dense(150, 256, 296)],
    ids=["u4", "w4a8", "f16"],
)
def test_every_tile_fits_little_shared_memory(nvidia, rng, monkeypatch, problem):
    for pd in with_each_tile(nvidia.engine, monkeypatch, lambda: describe(nvidia, problem, "mma")):
        check_matmul(pd, nvidia, rng)


def test_runtime_m_builds_nothing_after_create(nvidia, rng):
    pd = describe(nvidia, quantized(dnn.RUNTIME, 384, 136, tag="any"), None)
    pd.create()
    built = nvidia.engine.programs_built
    for m in (1, 5, 16, 17, 33, 100, 241, 300, 700, 4100):
        descs = {"src": dnn.MemoryDesc((m, 384), "f16"), "dst": dnn.MemoryDesc((m, 136), "f16")}
        check_matmul(pd, nvidia, rng, descs)
    assert nvidia.engine.programs_built == built


@pytest.mark.sampled(2)
@pytest.mark.parametrize("impl", ["mma", "wgmma"])
def test_runtime_m_splits_a_thin_last_wave(nvidia, rng, impl):
    pd = describe(nvidia, quantized(dnn.RUNTIME, 2048, 136, tag="any"), impl)
    for m in (1030, 2050):
        descs = {"src": dnn.MemoryDesc((m, 2048), "f16"), "dst": dnn.MemoryDesc((m, 136), "f16")}
        check_matmul(pd, nvidia, rng, descs)


@pytest.mark.parametrize("name", ["u4 bf16", "u4 partial group", "f16", "s8 exact"])
@pytest.mark.sampled(4)
def test_buffers_at_odd_offsets(nvidia, rng, name):
    check_matmul(describe(nvidia, CASES[name], None), nvidia, rng, misalign=1)


def describe_split(stream, impl):
    pd = describe(stream, quantized(24, 8192, 32, dst=dnn.MemoryDesc((24, 32), "f32")), impl)
    lowering = pd._state.lowerings[0]
    tile = lowering.selection.ranked[0].tile(lowering.folded, pd.engine._backend.facts)
    assert (tile.splits if impl == "mma_decode" else tile.max_splits) > 1
    return pd


@pytest.mark.parametrize("impl", ["mma_decode", "mma", "wgmma"])
@pytest.mark.sampled(3)
def test_split_k_gives_the_same_bits_every_time(nvidia, rng, impl):
    pd = describe_split(nvidia, impl)
    values = random_arguments(rng, pd.args)
    first, *others = (execute(pd, nvidia, values)["dst"] for _ in range(4))
    assert np.isfinite(first).all()
    for other in others:
        np.testing.assert_array_equal(other, first)


@pytest.mark.parametrize("impl", ["mma_decode", "mma", "wgmma"])
def test_split_k_ends_when_its_work_groups_run_one_by_one(nvidia, simulator, rng, impl):
    """As on a GPU that others use too. Only the simulator can be held to that."""
    pd = describe_split(nvidia, impl)
    values = random_arguments(rng, pd.args)
    at_once = execute(pd, nvidia, values)["dst"]
    if not simulator:
        pytest.skip("needs the simulator")
    simulator.resident = 1
    for _ in range(2):
        np.testing.assert_array_equal(execute(pd, nvidia, values)["dst"], at_once)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("impl", ["mma_decode", "mma", "wgmma"])
@pytest.mark.parametrize("token", [0.0, -0.0, np.nan])
def test_split_k_passes_on_any_sum_and_leaves_its_workspace_zero(nvidia, rng, impl, token):
    pd = describe_split(nvidia, impl)
    values = random_arguments(rng, pd.args) | {"src": np.full(pd.args["src"].dims, token)}
    np.testing.assert_array_equal(execute(pd, nvidia, values)["dst"], np.full((24, 32), token))
    buffer = nvidia._queue.workspace(0, 0).split_k
    words = memory_over(nvidia.engine, dnn.MemoryDesc((buffer.size,), "u8"), buffer, 0)
    assert not words.numpy().any()


def check_fp8_is_exact(stream, rng, dims, accumulation, low, high):
    problem = dense(*dims, "f8_e4m3:f8_e5m2:f32", (None, "ba", None), accumulation=accumulation)
    pd = describe(stream, problem, "wgmma")
    values = {name: rng.integers(low, high, desc.dims) * 1.0 for name, desc in pd.args.items()}
    result = execute(pd, stream, values)["dst"]
    np.testing.assert_array_equal(result, values["src"] @ values["weights"])


@pytest.mark.parametrize("accumulation", ["relaxed", "any"])
@pytest.mark.sampled(2)
def test_native_fp8_is_exact_on_small_integers(nvidia, rng, accumulation):
    check_fp8_is_exact(nvidia, rng, (140, 400, 264), accumulation, -4, 5)


@pytest.mark.parametrize("n", [64, 1408, 2112, 2816])
@pytest.mark.sampled(4)
def test_relaxed_fp8_adds_up_its_stages_in_f32(nvidia, simulator, rng, n):
    """128 of these products fit the 14 bits of the tensor cores, but the whole sum needs 16."""
    dims = (130, 4100, n // 11) if simulator else (1500, 4100, n)  # It has few multiprocessors.
    check_fp8_is_exact(nvidia, rng, dims, "relaxed", 0, 8)


@pytest.mark.parametrize("dims", [(3, 400, 264), (300, 1024, 2100), (1500, 384, 2816)])
@pytest.mark.sampled(3)
def test_fp8_blocks_scale_each_stage(nvidia, rng, dims):
    pd = describe(nvidia, fp8_blocks(*dims), "wgmma")
    values = {name: rng.integers(-4, 5, desc.dims) * 1.0 for name, desc in pd.args.items()}
    values |= {name: 2 ** (values[name] // 2) for name in ("src_scales", "weights_scales")}
    expected = dequantized(values, pd.attr, "src") @ dequantized(values, pd.attr, "weights")
    np.testing.assert_array_equal(execute(pd, nvidia, values)["dst"], expected)


@pytest.mark.parametrize("impl", ["mma_decode", "wgmma"])
@pytest.mark.parametrize("src", ["f16", "bf16"])
@pytest.mark.parametrize("weights", ["f8_e4m3", "f8_e5m2"])
@pytest.mark.sampled(4)
def test_every_fp8_weight_is_decoded(nvidia, impl, src, weights):
    pd = describe(nvidia, dense(1, 8, 256, f"{src}:{weights}:f32", (None, "any", None)), impl)
    codes = np.zeros((8, 256))
    codes[3] = np.arange(256, dtype=np.uint8).view(dnn.DType(weights).numpy)
    result = execute(pd, nvidia, {"src": np.ones((1, 8)), "weights": codes})["dst"]
    np.testing.assert_array_equal(result[0], codes[3])
