"""The tiled gemm, the gemv and the dot, shaped as for a large GPU, on whatever device is here."""

import attrs
import numpy as np
import ocloc
import pytest
from harness import check_matmul, execute, random_arguments

import dnnpy as dnn
from dnnpy import RUNTIME, Attr, Quant
from dnnpy import MemoryDesc as Desc
from dnnpy._core.device_facts import DeviceFacts
from dnnpy.gpu.generic.gemm import gemm_sums, tiled
from dnnpy.post_ops import Binary, Eltwise, Sum

TILED, GEMV, DOT = (f"generic:gemm:{name}" for name in ("tiled", "gemv", "dot"))
UNKNOWN_GPU = DeviceFacts(name="unknown", kind="gpu", compute_units=64)


def stream_with(engine, **facts):
    own = dnn.Engine() if engine.runtime == "cuda" else dnn.Engine.from_context(engine.context)
    own._backend.facts = attrs.evolve(own._backend.facts, **facts)
    return dnn.Stream(own)


@pytest.fixture(autouse=True)
def unroll_for_real_gpus_only(engine, monkeypatch):
    """A CPU that stands in for a GPU would take twice as long to build the same sums."""
    if engine._backend.facts.kind != "gpu":
        monkeypatch.setattr(gemm_sums, "_unrolls", lambda facts: facts in ocloc.GPUS.values())


@pytest.fixture(scope="module")
def gpu(engine):
    return stream_with(engine, kind="gpu", compute_units=64)


def problem(m, k, n, types="f32:f32:f32", tags="ab:ab:ab", **more):
    dims = ((m, k), (k, n), (m, n))
    descs = [Desc(*each) for each in zip(dims, types.split(":"), tags.split(":"), strict=True)]
    return dict(zip(("src", "weights", "dst"), descs, strict=True)) | more


def check(stream, rng, impl, arguments, misalign=0):
    pd = dnn.MatmulDesc(stream.engine, **arguments, impl=impl)
    check_matmul(pd, stream, rng, misalign=misalign)
    return pd


def grouped(group, scales="f16", zero_points="u4"):
    def quant(dtype):
        return {"weights": Quant(mask=3, groups=(group, 1), dtype=dtype)} if dtype else {}

    return Attr(scales=quant(scales), zero_points=quant(zero_points))


@pytest.mark.parametrize(
    ("m", "n", "impl"),
    [(1, 1, DOT), (1, 300, GEMV), (300, 1, GEMV), (8, 300, GEMV), (9, 9, TILED), (300, 300, TILED)],
)
def test_the_shape_picks_the_kernel(engine, m, n, impl):
    pd = dnn.MatmulDesc(ocloc.pretend(engine, UNKNOWN_GPU), **problem(m, 500, n))
    assert pd.impl == impl
    assert set(pd.impls) == {DOT, GEMV, TILED, "generic:gemm:ref"}


@pytest.mark.parametrize("index", range(len(tiled.TILES)))
def test_every_tile(engine, rng, monkeypatch, index):
    tile = list(tiled.TILES)[index]
    monkeypatch.setattr(tiled, "TILES", {tile: 1})
    # The tallest tile is for NVIDIA's GPUs alone; for an old one the text has no inline PTX.
    stream = stream_with(engine, kind="gpu", name=f"tile {index}", nvidia_sm=50)
    tags = ("ab:ab:ab", "ba:ba:ab", "ab:ba:ba")[index % 3]
    check(stream, rng, TILED, problem(tile.m + 3, 41, tile.n + 13, tags=tags))


@pytest.mark.parametrize(
    ("impl", "shape", "types", "tags"),
    [
        (TILED, (24, 528, 40), "f16:f16:f16", "ab:ab:ab"),
        (TILED, (19, 37, 21), "f64:f32:f64", "Ab4a:BA4a8b2a:AB4a4b"),
        (TILED, (10, 1, 20), "f32:f32:f32", "ab:ab:ab"),
        (GEMV, (10, 1, 1), "f32:f32:f32", "ab:ab:ab"),
        (GEMV, (1, 1096, 72), "f16:f16:f16", "ab:ba:ab"),
        (GEMV, (3, 4500, 21), "bf16:bf16:f32", "ab:ab:ab"),
        (GEMV, (45, 77, 1), "f32:f8_e4m3:f32", "ab:ab:ab"),
        (GEMV, (45, 77, 2), "f64:f32:f64", "ba:ab:ba"),
        (GEMV, (11, 37, 21), "f32:f4_e2m1:u4", "Ab4a:BA4a8b2a:AB4a4b"),
        (DOT, (1, 20003, 1), "f16:f16:f32", "ab:ab:ab"),
        (DOT, (3, 50, 2), "f32:s8:bf16", "ba:ab:ab"),
    ],
)
def test_types_and_layouts(gpu, rng, impl, shape, types, tags):
    check(gpu, rng, impl, problem(*shape, types, tags))


@pytest.mark.parametrize(
    ("impl", "shape", "weights", "tag", "attr"),
    [
        (GEMV, (1, 2304, 24), "u4", "any", grouped(128)),
        (GEMV, (1, 4200, 72), "u4", "ab", grouped(128)),
        (GEMV, (2, 2304, 24), "s4", "ab", grouped(128, zero_points="s8")),
        (GEMV, (1, 200, 13), "s4", "ba", grouped(32, zero_points="f16")),
        (GEMV, (1, 203, 16), "u4", "ab", grouped(20, "e8m0", None)),
        (GEMV, (2, 100, 19), "u8", "ba", grouped(1, "f32", "u8")),
        (TILED, (20, 320, 24), "u4", "any", grouped(128)),
        (TILED, (20, 75, 19), "s4", "ab", grouped(20, zero_points="f16")),
    ],
)
def test_quantized_weights(gpu, rng, impl, shape, weights, tag, attr):
    check(gpu, rng, impl, problem(*shape, f"f16:{weights}:f32", f"ab:{tag}:ab", attr=attr))


@pytest.mark.parametrize("impl", [TILED, GEMV])
@pytest.mark.parametrize(("src_group", "weights_group"), [(32, 64), (6, 9)])
def test_integer_sums_with_groups_on_both_operands(gpu, rng, impl, src_group, weights_group):
    attr = Attr(
        scales={
            "src": Quant(mask=3, groups=(2, src_group)),
            "weights": Quant(mask=3, groups=(weights_group, 3)),
        },
        zero_points={
            "src": Quant(mask=2, groups=(1, src_group), dtype="u8"),
            "weights": Quant(mask=2, dtype="s8"),
        },
    )
    check(gpu, rng, impl, problem(13, 300, 3, "u8:s8:f32", attr=attr))


@pytest.mark.parametrize("impl", [TILED, GEMV, DOT])
def test_integer_sums_are_exact_beyond_f32(gpu, rng, impl):
    pd = dnn.MatmulDesc(gpu.engine, **problem(2, 9000, 9, "u8:u8:s32"), impl=impl)
    values = random_arguments(rng, pd.args)
    expected = values["src"] @ values["weights"]
    assert expected.min() > 2**26
    np.testing.assert_array_equal(execute(pd, gpu, values)["dst"], expected)


@pytest.mark.parametrize("impl", [TILED, GEMV])
@pytest.mark.parametrize("group", [48, 1200])
def test_the_callers_reductions_are_used(gpu, rng, impl, group):
    attr = Attr(
        zero_points={
            "src": Quant(mask=1, dtype="u8"),
            "weights": Quant(mask=3, groups=(group, 1), dtype="s8"),
        },
        precomputed_reductions={"src": Quant(mask=3, groups=(1, group), dtype="s32")},
    )
    pd = dnn.MatmulDesc(gpu.engine, **problem(3, 1200, 10, "u8:s8:s32", attr=attr), impl=impl)
    values = random_arguments(rng, pd.args)
    src_zero = values["src_zero_points"]
    expected = (values["src"] - src_zero) @ values["weights"]
    expected += (group * src_zero - values["src_reductions"]) @ values["weights_zero_points"]
    np.testing.assert_array_equal(execute(pd, gpu, values)["dst"], expected)


@pytest.mark.parametrize("impl", [TILED, GEMV])
@pytest.mark.parametrize("k", [40, 5000])
def test_batches_broadcast_and_the_epilogue_runs_once(gpu, rng, impl, k):
    attr = Attr(
        scales={"src": Quant(mask=0b0100), "weights": Quant(mask=0b1000)},
        post_ops=[Sum(), Eltwise("relu", alpha=0.5), Binary("mul", Desc((2, 1, 3, 1), "f32"))],
    )
    descs = {
        "src": Desc((2, 1, 3, k), "f32"),
        "weights": Desc((1, 2, k, 11), "s8"),
        "bias": Desc((1, 2, 1, 11), "f32"),
        "dst": Desc((2, 2, 3, 11), "f32"),
    }
    check(gpu, rng, impl, descs | {"attr": attr}, misalign=1)


@pytest.mark.parametrize("impl", [TILED, GEMV, DOT])
def test_one_program_serves_every_n_and_k(gpu, rng, impl):
    def descs(k, n):
        return {
            "src": Desc((2, k), "f16", strides=(6000, 1)),
            "weights": Desc((k, n), "f16", strides=(1, 6000)),
            "dst": Desc((2, n), "f32", strides=(80, 1)),
        }

    pd = dnn.MatmulDesc(gpu.engine, **descs(RUNTIME, RUNTIME), impl=impl)
    pd.create()
    built = gpu.engine.programs_built
    for k, n in ((1, 1), (7, 80), (64, 33), (5999, 9)):
        check_matmul(pd, gpu, rng, descs(k, n))
    assert gpu.engine.programs_built == built


def test_attention_over_a_growing_cache(gpu, rng):
    def scores(t):
        keys = Desc((2, 64, t), "f16", strides=(64 * 1024, 1, 64))
        return {"src": Desc((2, 4, 64), "f16"), "weights": keys, "dst": probabilities(t)}

    def mix(t):
        values = Desc((2, t, 64), "f16", strides=(64 * 1024, 64, 1))
        return {"src": probabilities(t), "weights": values, "dst": Desc((2, 4, 64), "f16")}

    def probabilities(t):
        return Desc((2, 4, t), "f16", strides=(4096, 1024, 1))

    for descs in (scores, mix):
        pd = dnn.MatmulDesc(gpu.engine, **descs(RUNTIME), impl=GEMV)
        for t in (1, 8, 77, 1024):
            check_matmul(pd, gpu, rng, descs(t))


@pytest.mark.parametrize("impl", [TILED, GEMV])
def test_runtime_m_and_strides(gpu, rng, impl):
    open_descs = {
        "src": Desc((RUNTIME, 40), "f32", strides=(RUNTIME, RUNTIME)),
        "weights": Desc((40, 2), "f32"),
        "dst": Desc((RUNTIME, 2), "f32"),
    }
    pd = dnn.MatmulDesc(gpu.engine, **open_descs, impl=impl)
    for m, tag in ((1, "ab"), (5, "ba"), (150, "ab")):
        check_matmul(pd, gpu, rng, {"src": Desc((m, 40), "f32", tag), "dst": Desc((m, 2), "f32")})


@pytest.mark.parametrize("impl", [TILED, GEMV])
def test_infinities_at_a_ragged_edge_stay_infinite(gpu, rng, impl):
    pd = dnn.MatmulDesc(gpu.engine, **problem(2, 13, 9), impl=impl)
    values = random_arguments(rng, pd.args)
    values["src"][0, -1] = values["weights"][-1, -1] = np.inf
    expected = (values["src"][:, :, None] * values["weights"]).sum(axis=1)
    np.testing.assert_allclose(execute(pd, gpu, values)["dst"], expected, atol=1e-5)


@pytest.mark.parametrize("impl", [TILED, GEMV, DOT])
def test_a_small_device_gets_small_work_groups(engine, rng, impl):
    stream = stream_with(engine, max_work_group=32, local_memory=4096, compute_units=64)
    pd = check(stream, rng, impl, problem(8, 1100, 24))
    (text,) = ocloc.program_texts(pd)
    assert int(text.source.partition("#define THREADS ")[2].split()[0]) <= 32


def test_a_device_without_local_memory_gets_the_reference(engine):
    tiny = ocloc.pretend(engine, attrs.evolve(UNKNOWN_GPU, local_memory=0))
    pd = dnn.MatmulDesc(tiny, **problem(64, 64, 64))
    assert pd.impls == ["generic:gemm:ref"]
    assert "local memory" in pd.explain()


@ocloc.needs_ocloc
@pytest.mark.parametrize("device", ["dg2", "pvc"])
@pytest.mark.parametrize(
    ("impl", "m", "types", "attr"),
    [(TILED, 4096, "f32:f32:f32", None), (GEMV, 8, "f16:u4:f16", grouped(128))],
)
def test_plain_layouts_do_not_spill_on_intel_gpus(engine, device, impl, m, types, attr):
    """BLAS calls cannot pack their weights, so there too they get the generic kernels."""
    arguments = problem(m, 4096, 4096, types, attr=attr)
    pd = dnn.MatmulDesc(ocloc.pretend(engine, ocloc.GPUS[device]), **arguments)
    assert pd.impl == impl
    ocloc.check_compiles_without_spills(pd)


@pytest.mark.parametrize(
    ("m", "tags", "impl"), [(1, "ab:ba:ab", GEMV), (3, "ab:ab:ab", GEMV), (40, "ab:ba:ab", TILED)]
)
@pytest.mark.parametrize("has_codebook", [False, True])
def test_block_formats_with_k_shared_between_work_groups(gpu, rng, m, tags, impl, has_codebook):
    groups, blocks = ({"weights": Quant(3, (size, 1), t)} for size, t in [(32, "u8"), (256, "f16")])
    codebooks = {"weights": rng.normal(size=16)} if has_codebook else None
    attr = Attr(groups, super_scales=blocks, mins=groups, super_mins=blocks, codebooks=codebooks)
    check(gpu, rng, impl, problem(m, 8192, 24, "f32:u4:f32", tags, attr=attr))
