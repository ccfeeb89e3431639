"""The NVIDIA kernels, run where there is such a GPU."""

import attrs
import numpy as np
import pytest
from harness import check_matmul, execute, random_arguments
from nvidia_cases import CASES, PACKED, dense, quantized

import dnnpy as dnn
from dnnpy._frozen_map import FrozenMap


@pytest.fixture
def gpu_stream(stream):
    if stream.engine._facts.nvidia_sm < 80:
        pytest.skip("needs an NVIDIA GPU with tensor cores")
    return stream


def describe(stream, problem, impl):
    if impl == "wgmma" and stream.engine._facts.nvidia_sm != 90:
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
        ("mma", quantized(150, 2200, 300)),
        ("mma", dense(150, 2200, 296)),
        ("wgmma", quantized(270, 2200, 300)),
        ("wgmma", quantized(270, 2200, 300, "bf16", "u8", group=32, scale="f32")),
        ("wgmma", dense(150, 2200, 296)),
    ],
)
def test_every_tile_that_the_tuner_may_choose(gpu_stream, rng, monkeypatch, impl, problem):
    engine = gpu_stream.engine
    lowering = describe(gpu_stream, problem, impl)._state.lowerings[0]
    kernel, facts = lowering.selection.ranked[0], engine._facts
    for tile in kernel.candidates(lowering.folded, facts):
        tuning = FrozenMap({kernel.tuning_key(lowering.folded): tuple(tile)})
        monkeypatch.setattr(engine, "_facts", attrs.evolve(facts, tuning=tuning))
        assert kernel.tile(lowering.folded, engine._facts) == tile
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


@pytest.mark.parametrize("impl", ["mma", "wgmma"])
def test_split_k_gives_the_same_bits_every_time(gpu_stream, rng, impl):
    pd = describe(gpu_stream, quantized(48, 16384, 256, dst=dnn.MemoryDesc((48, 256), "f32")), impl)
    lowering = pd._state.lowerings[0]
    assert lowering.selection.ranked[0].tile(lowering.folded, pd.engine._facts).max_splits > 1
    values = random_arguments(rng, pd.args)
    first, *others = (execute(pd, gpu_stream, values)["dst"] for _ in range(4))
    assert np.isfinite(first).all()
    for other in others:
        np.testing.assert_array_equal(other, first)


def test_native_fp8_is_exact_on_small_integers(gpu_stream, rng):
    types, tags = "f8_e4m3:f8_e5m2:f32", (None, "ba", None)
    pd = describe(gpu_stream, dense(140, 400, 264, types, tags, accumulation="relaxed"), "wgmma")
    values = {name: rng.integers(-4, 5, desc.dims) * 1.0 for name, desc in pd.args.items()}
    result = execute(pd, gpu_stream, values)["dst"]
    np.testing.assert_array_equal(result, values["src"] @ values["weights"])
