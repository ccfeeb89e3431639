"""The NVIDIA kernels, run where there is such a GPU."""

import attrs
import numpy as np
import pytest
from harness import check_matmul, dequantized, execute, random_arguments
from nvidia_cases import CASES, PACKED, blocks, dense, fp8_blocks, fused, gated, quantized

import dnnpy as dnn
from dnnpy._core.frozen_map import FrozenMap
from dnnpy._runtime.memory import memory_over


@pytest.fixture
def gpu_stream(stream):
    if stream.engine._backend.facts.nvidia_sm < 80:
        pytest.skip("needs an NVIDIA GPU with tensor cores")
    return stream


def describe(stream, problem, impl):
    if impl == "wgmma" and stream.engine._backend.facts.nvidia_sm != 90:
        pytest.skip("needs Hopper")
    return dnn.MatmulDesc(stream.engine, **problem, impl=impl)


@pytest.mark.parametrize("name", [*PACKED, "bf16 few tokens", "f16 K innermost"])
def test_decode(gpu_stream, rng, name):
    check_matmul(describe(gpu_stream, CASES[name], "mma_decode"), gpu_stream, rng)


@pytest.mark.parametrize("impl", ["mma", "wgmma"])
@pytest.mark.parametrize("name", CASES)
def test_tiled(gpu_stream, rng, name, impl):
    check_matmul(describe(gpu_stream, CASES[name], impl), gpu_stream, rng)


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
        ("mma_decode", blocks(13, 2304, 300, "bf16", "q2_k")),
        ("wgmma", blocks(270, 768, 304, "bf16", "q2_k")),
        ("mma", gated(quantized(150, 2200, 304))),
        ("wgmma", gated(quantized(270, 2200, 304, tag="any"))),
        ("wgmma", gated(dense(150, 2200, 300))),
        ("mma", quantized(150, 2200, 300)),
        ("mma", dense(150, 2200, 296)),
        ("wgmma", quantized(270, 2200, 300)),
        ("wgmma", quantized(270, 2200, 300, "bf16", "u8", group=32, scale="f32")),
        ("wgmma", dense(150, 2200, 296)),
        ("wgmma", dense(152, 2200, 301, tags=("ba", "ba", None))),
        ("wgmma", quantized(333, 1100, 320, tag="any", **fused(333, 320))),
        ("wgmma", dense(270, 520, 600, post_ops=fused(270, 600)["post_ops"])),
    ],
)
def test_every_tile_that_the_tuner_may_choose(gpu_stream, rng, monkeypatch, impl, problem):
    engine = gpu_stream.engine
    lowering = describe(gpu_stream, problem, impl)._state.lowerings[0]
    kernel, facts = lowering.selection.ranked[0], engine._backend.facts
    for tile in kernel.candidates(lowering.folded, facts):
        tuning = FrozenMap({kernel.tuning_key(lowering.folded): tuple(tile)})
        monkeypatch.setattr(engine._backend, "facts", attrs.evolve(facts, tuning=tuning))
        assert kernel.tile(lowering.folded, engine._backend.facts) == tile
        check_matmul(describe(gpu_stream, problem, impl), gpu_stream, rng)


def test_runtime_m_builds_nothing_after_create(gpu_stream, rng):
    pd = describe(gpu_stream, quantized(dnn.RUNTIME, 2176, 392, tag="any"), None)
    pd.create()
    built = gpu_stream.engine.programs_built
    for m in (1, 5, 16, 17, 33, 100, 241, 300, 700, 4100):
        descs = {"src": dnn.MemoryDesc((m, 2176), "f16"), "dst": dnn.MemoryDesc((m, 392), "f16")}
        check_matmul(pd, gpu_stream, rng, descs)
    assert gpu_stream.engine.programs_built == built


@pytest.mark.parametrize("name", ["u4 bf16", "u4 partial group", "f16", "s8 exact"])
def test_buffers_at_odd_offsets(gpu_stream, rng, name):
    check_matmul(describe(gpu_stream, CASES[name], None), gpu_stream, rng, misalign=1)


def describe_split(stream, impl):
    pd = describe(stream, quantized(48, 16384, 256, dst=dnn.MemoryDesc((48, 256), "f32")), impl)
    lowering = pd._state.lowerings[0]
    tile = lowering.selection.ranked[0].tile(lowering.folded, pd.engine._backend.facts)
    assert (tile.splits if impl == "mma_decode" else tile.max_splits) > 1
    return pd


@pytest.mark.parametrize("impl", ["mma_decode", "mma", "wgmma"])
def test_split_k_gives_the_same_bits_every_time(gpu_stream, rng, impl):
    pd = describe_split(gpu_stream, impl)
    values = random_arguments(rng, pd.args)
    first, *others = (execute(pd, gpu_stream, values)["dst"] for _ in range(4))
    assert np.isfinite(first).all()
    for other in others:
        np.testing.assert_array_equal(other, first)


@pytest.mark.parametrize("impl", ["mma_decode", "mma", "wgmma"])
@pytest.mark.parametrize("token", [0.0, -0.0, np.nan])
def test_split_k_passes_on_any_sum_and_leaves_its_workspace_zero(gpu_stream, rng, impl, token):
    pd = describe_split(gpu_stream, impl)
    values = random_arguments(rng, pd.args) | {"src": np.full(pd.args["src"].dims, token)}
    np.testing.assert_array_equal(execute(pd, gpu_stream, values)["dst"], np.full((48, 256), token))
    buffer = gpu_stream._queue.workspace(0, 0).split_k
    words = memory_over(gpu_stream.engine, dnn.MemoryDesc((buffer.size,), "u8"), buffer, 0)
    assert not words.numpy().any()


def check_fp8_is_exact(stream, rng, dims, accumulation, low, high):
    problem = dense(*dims, "f8_e4m3:f8_e5m2:f32", (None, "ba", None), accumulation=accumulation)
    pd = describe(stream, problem, "wgmma")
    values = {name: rng.integers(low, high, desc.dims) * 1.0 for name, desc in pd.args.items()}
    result = execute(pd, stream, values)["dst"]
    np.testing.assert_array_equal(result, values["src"] @ values["weights"])


@pytest.mark.parametrize("accumulation", ["relaxed", "any"])
def test_native_fp8_is_exact_on_small_integers(gpu_stream, rng, accumulation):
    check_fp8_is_exact(gpu_stream, rng, (140, 400, 264), accumulation, -4, 5)


@pytest.mark.parametrize("n", [64, 1408, 2112, 2816])
def test_relaxed_fp8_adds_up_its_stages_in_f32(gpu_stream, rng, n):
    """128 of these products fit the 14 bits of the tensor cores, but the whole sum needs 16."""
    check_fp8_is_exact(gpu_stream, rng, (1500, 4100, n), "relaxed", 0, 8)


@pytest.mark.parametrize("dims", [(3, 400, 264), (300, 1024, 2100), (1500, 384, 2816)])
def test_fp8_blocks_scale_each_stage(gpu_stream, rng, dims):
    pd = describe(gpu_stream, fp8_blocks(*dims), "wgmma")
    values = {name: rng.integers(-4, 5, desc.dims) * 1.0 for name, desc in pd.args.items()}
    values |= {name: 2 ** (values[name] // 2) for name in ("src_scales", "weights_scales")}
    expected = dequantized(values, pd.attr, "src") @ dequantized(values, pd.attr, "weights")
    np.testing.assert_array_equal(execute(pd, gpu_stream, values)["dst"], expected)


@pytest.mark.parametrize("impl", ["mma_decode", "wgmma"])
@pytest.mark.parametrize("src", ["f16", "bf16"])
@pytest.mark.parametrize("weights", ["f8_e4m3", "f8_e5m2"])
def test_every_fp8_weight_is_decoded(gpu_stream, impl, src, weights):
    pd = describe(gpu_stream, dense(1, 8, 256, f"{src}:{weights}:f32", (None, "any", None)), impl)
    codes = np.zeros((8, 256))
    codes[3] = np.arange(256, dtype=np.uint8).view(dnn.DType(weights).numpy)
    result = execute(pd, gpu_stream, {"src": np.ones((1, 8)), "weights": codes})["dst"]
    np.testing.assert_array_equal(result[0], codes[3])
