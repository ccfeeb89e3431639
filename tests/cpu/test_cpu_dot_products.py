"""The kernels on dot-product instructions: natively where this CPU can, and by their twins in C."""

import functools
import re
import shutil
import subprocess

import attention_harness
import attrs
import numpy as np
import pytest
from cpu_harness import describe, older_cpu, quantized
from harness import check_matmul, dequantized, execute, few_examples, random_arguments
from hypothesis import given
from hypothesis import strategies as st

import dnnpy as dnn
from dnnpy import RUNTIME, Attr, Quant
from dnnpy import MemoryDesc as Desc
from dnnpy._runtime.engine import backend_of
from dnnpy.cpu.gemm.tiles import lacks
from dnnpy.post_ops import Eltwise, Glu, Sum
from dnnpy.primitives.base.descriptor import lowerings_of, with_facts
from dnnpy.primitives.base.plan import plan

BYTES = ["amx_int8", "avx512_vnni"]
NIBBLES = [*BYTES, "avx2_int8"]
BF16 = ["amx_bf16", "avx512_bf16"]

ZEN3 = {"vector_width": 8, "cpu_features": frozenset({"AuthenticAMD", "avx2"})}
ICE_LAKE = {"vector_width": 16, "cpu_features": frozenset({"avx2", "avx512_vnni"})}
ZEN4 = {**ICE_LAKE, "cpu_features": ICE_LAKE["cpu_features"] | {"AuthenticAMD", "avx512_bf16"}}
SAPPHIRE_RAPIDS = {
    **ICE_LAKE,
    "cpu_features": ICE_LAKE["cpu_features"] | {"avx512_bf16", "amx_int8", "amx_bf16"},
}
NO_FEATURES = {"cpu_features": frozenset()}


def streams_for(stream, impl):
    """The twin's, and also the instruction's if this CPU has it."""
    yield older_cpu(stream, **NO_FEATURES)
    facts = backend_of(stream.engine).facts
    if impl == "avx2_int8" and "avx2" in facts.cpu_features:
        yield older_cpu(stream, vector_width=8)
    elif not lacks(facts, impl):
        yield stream


@pytest.mark.parametrize(
    ("cpu", "m", "types", "attr", "expected"),
    [
        (SAPPHIRE_RAPIDS, 64, "bf16:bf16:bf16", None, "amx_bf16"),
        (SAPPHIRE_RAPIDS, 1, "bf16:bf16:bf16", None, "stream"),
        (SAPPHIRE_RAPIDS, 64, "bf16:u4:bf16", quantized(), "amx_bf16"),
        (SAPPHIRE_RAPIDS, 64, "u8:s8:s32", None, "amx_int8"),
        (SAPPHIRE_RAPIDS, 64, "f32:u4:f32", quantized(fpmath="s8"), "amx_int8"),
        (SAPPHIRE_RAPIDS, 1, "f32:u4:f32", quantized(fpmath="s8"), "avx512_vnni"),
        (SAPPHIRE_RAPIDS, 64, "f32:f32:f32", None, "blocked"),
        (SAPPHIRE_RAPIDS, 64, "f32:f32:f32", Attr(fpmath="bf16"), "amx_bf16"),
        (ZEN4, 64, "bf16:bf16:bf16", None, "avx512_bf16"),
        (ZEN4, 64, "s8:s8:s32", None, "avx512_vnni"),
        (ZEN4, 512, "f32:u4:f32", quantized(), "blocked"),
        (ICE_LAKE, 64, "bf16:bf16:bf16", None, "blocked"),
        (ICE_LAKE, 512, "f32:u4:f32", quantized(fpmath="any"), "blocked"),
        (ZEN3, 64, "f32:u4:f32", quantized(fpmath="s8"), "avx2_int8"),
        (ZEN3, 64, "u8:s8:s32", None, "blocked"),
        (NO_FEATURES, 64, "u8:s8:s32", None, "blocked"),
    ],
)
def test_each_cpu_gets_only_its_own_instructions(stream, cpu, m, types, attr, expected):
    pd = describe(older_cpu(stream, **cpu), (m, 512, 256), types, attr=attr)
    assert pd.impl == f"cpu:gemm:{expected}"


def test_a_blob_from_a_cpu_with_other_instructions_is_compiled_again(stream, rng, monkeypatch):
    monkeypatch.setenv("DNNPY_DISK_CACHE", "0")
    theirs = older_cpu(stream, cpu_features=frozenset({"another CPU's"}))
    blob = describe(theirs, (3, 24, 40), "f32:f32:f32").create().cache_blob()
    ours = older_cpu(stream)
    pd = describe(ours, (3, 24, 40), "f32:f32:f32")
    pd.create(blob)
    programs = backend_of(ours.engine).programs
    assert (programs.restored, programs.compiled) == (0, 1)
    check_matmul(pd, ours, rng)


@pytest.mark.parametrize(
    ("impl", "types", "tag", "m"),
    [
        ("amx_int8", "u8:s8:s32", "ab", 37),
        ("amx_int8", "s8:u8:s32", "ba", 9),
        ("amx_int8", "s8:s4:s32", "any", 20),
        ("avx512_vnni", "u8:s8:s32", "any", 37),
        ("avx512_vnni", "s8:s8:s32", "ba", 9),
        ("avx512_vnni", "u8:u8:s32", "ab", 2),
        ("avx512_vnni", "s8:s8:s32", "ab", 7),
        ("avx2_int8", "u8:s4:s32", "any", 7),
    ],
)
def test_integer_sums_are_exact_beyond_f32(stream, rng, impl, types, tag, m):
    zero_points = {"src": Quant(mask=0b01), "weights": Quant(mask=0b10, dtype="u8")}
    for each in streams_for(stream, impl):
        pd = describe(each, (m, 2203, 75), types, tag, Attr(zero_points=zero_points), impl)
        values = random_arguments(rng, pd.args)
        values["src_zero_points"] = rng.integers(-2000, 2000, (m, 1))
        values["weights_zero_points"] = rng.integers(200, 256, (1, 75))
        expected = dequantized(values, pd.attr, "src") @ dequantized(values, pd.attr, "weights")
        assert 2**24 < np.abs(expected).max() < 2**31
        np.testing.assert_array_equal(execute(pd, each, values)["dst"], expected)


@pytest.mark.parametrize("impl", NIBBLES)
def test_the_largest_products_do_not_saturate(stream, impl):
    weights, top = ("u4", 15) if impl == "avx2_int8" else ("u8", 255)
    for each in streams_for(stream, impl):
        pd = describe(each, (2, 512, 64), f"s8:{weights}:s32", impl=impl)
        values = {"src": np.full((2, 512), [[-128], [127]]), "weights": np.full((512, 64), top)}
        result = execute(pd, each, {**values, "dst": np.zeros((2, 64))})["dst"]
        np.testing.assert_array_equal(result, values["src"] @ values["weights"])


def rounded_to_s8(src, group):
    """In f32, as ties must fall the same way. The kernel's one FMA rounds as f64 does."""
    padded = np.pad(src.astype(np.float32), ((0, 0), (0, -src.shape[1] % group)))
    groups = padded.reshape(len(src), -1, group)
    largest = np.abs(groups).max(axis=-1, keepdims=True)
    codes = np.rint(groups.astype(np.float64) * (np.float32(127) / largest))
    return (codes * largest / 127).reshape(padded.shape)[:, : src.shape[1]]


on_s8 = functools.partial(quantized, fpmath="s8")
K_QUANT = {
    "scales": {"weights": Quant(0b11, (32, 1), "u8")},
    "super_scales": {"weights": Quant(0b11, (256, 1), "f16")},
    "mins": {"weights": Quant(0b11, (32, 1), "u8")},
    "super_mins": {"weights": Quant(0b11, (256, 1), "f16")},
}


@pytest.mark.parametrize(
    ("impl", "shape", "types", "attr", "group"),
    [
        *((impl, (5, 603, 75), "f32:u4:f32", on_s8(), 32) for impl in NIBBLES),
        ("amx_int8", (40, 1300, 40), "bf16:s8:f32", on_s8((256, 1), "f32", None), 128),
        ("avx512_vnni", (70, 4300, 40), "f16:s4:f32", on_s8((64, 1), "f32", "f16"), 64),
        ("avx512_vnni", (9, 200, 40), "f32:s8:f32", on_s8((), "f32", None, 2), 128),
        ("avx512_vnni", (1, 512, 70), "f32:u4:f32", Attr(**K_QUANT, fpmath="s8"), 32),
        ("avx2_int8", (3, 256, 40), "f32:s4:f32", on_s8((128, 1)), 32),
    ],
)
def test_fpmath_s8_rounds_src_group_by_group(stream, rng, impl, shape, types, attr, group):
    for each in streams_for(stream, impl):
        pd = describe(each, shape, types, attr=attr, impl=impl)
        values = random_arguments(rng, pd.args)
        src, weights = rounded_to_s8(values["src"], group), dequantized(values, attr, "weights")
        error = np.abs(execute(pd, each, values)["dst"] - src @ weights)
        assert (error <= np.abs(src) @ np.abs(weights) * 2**-20).all()


def test_fpmath_s8_keeps_rows_apart_and_shows_what_is_not_finite(stream, rng):
    pd = describe(stream, (5, 64, 64), "f32:u4:f32", "any", quantized(fpmath="s8"), "avx512_vnni")
    values = random_arguments(rng, pd.args)
    src = values["src"]
    src[0, 3], src[1, 40], src[2] = np.inf, np.nan, 0
    src[3:] *= [[2.0**-80], [2.0**100]]
    result = execute(pd, stream, values)["dst"]
    assert np.isnan(result[:2]).all() and not result[2].any()
    expected = rounded_to_s8(src[3:], 32) @ dequantized(values, pd.attr, "weights")
    sizes = np.abs(expected).max(axis=1, keepdims=True)
    np.testing.assert_allclose(result[3:] / sizes, expected / sizes, rtol=0, atol=2e-6)


@pytest.mark.parametrize("impl", BF16)
@pytest.mark.parametrize(
    ("shape", "types", "tag", "attr"),
    [
        ((37, 1101, 75), "bf16:bf16:f32", "ab", None),
        ((9, 603, 40), "f8_e4m3:u8:f32", "ba", quantized((64, 1), "f32", "u8")),
        ((20, 555, 75), "bf16:s4:f32", "any", quantized((32, 1), "f16", "s4")),
    ],
)
def test_bf16_products_are_exact_and_summed_in_f32(stream, rng, impl, shape, types, tag, attr):
    for each in streams_for(stream, impl):
        pd = describe(each, shape, types, tag, attr, impl)
        values = random_arguments(rng, pd.args)
        src, weights = values["src"], dequantized(values, pd.attr, "weights")
        error = np.abs(execute(pd, each, values)["dst"] - src @ weights)
        assert (error <= np.abs(src) @ np.abs(weights) * 2**-20).all()


def test_fpmath_bf16_rounds_both_operands_to_nearest(stream, rng):
    pd = describe(stream, (9, 70, 40), "f32:f32:f32", "ab", Attr(fpmath="bf16"), "avx512_bf16")
    values = random_arguments(rng, pd.args)
    values["src"][0, 0] = np.uint32(0x7FFFFFFF).view(np.float32)
    src, weights = (
        values[n].astype(dnn.DType.bf16.numpy).astype(float) for n in ("src", "weights")
    )
    np.testing.assert_allclose(execute(pd, stream, values)["dst"], src @ weights, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("impl", "types"), [("amx_bf16", "bf16:u4"), ("avx512_vnni", "s8:u4"), ("avx512_vnni", "u8:s8")]
)
def test_runtime_sizes_batches_and_post_ops(stream, rng, impl, types):
    src, weights = types.split(":")

    def descs(m):
        return {"src": Desc((2, m, 200), src), "dst": Desc((2, m, 43), "f32")}

    attr = quantized(mask=0b110, post_ops=[Glu("swish", alpha=1), Sum(), Eltwise("relu")])
    sides = {"weights": Desc((2, 200, 86), weights, "any"), "bias": Desc((1, 1, 86), "f32")}
    pd = dnn.MatmulDesc(stream.engine, **descs(RUNTIME), **sides, attr=attr, impl=impl)
    pd.create = pd.create_lazily
    for m in (3, 70):
        check_matmul(pd, stream, rng, descs(m))


@few_examples(24)
@given(st.data())
def test_random_problems(stream, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    shape = [data.draw(st.integers(1, most)) * pick(1, 8) for most in (12, 150, 20)]
    impl = pick(*NIBBLES, *BF16)
    weights = pick("u4", "s4") if impl == "avx2_int8" else pick("u4", "s4", "u8", "s8")
    group, zeros = pick(16, 32, 96, 2048), pick(None, weights)
    attr = quantized((group, pick(1, 1, 5)), pick(None, "f32", "bf16"), zeros)
    if impl in BF16:
        src = pick("bf16", "f8_e5m2")
    else:
        src, on_src = pick("u8", "s8"), Quant(0b11, (1, group))
        src_zeros = pick({}, {"src": attrs.evolve(on_src, dtype=src)})
        attr = Attr({**attr.scales, **pick({}, {"src": on_src})}, {**attr.zero_points, **src_zeros})
    tags = pick("any", "any", "ab", "ba", "BA8a16b"), pick("ab", "ab", "ba")
    each = pick(*streams_for(stream, impl))
    pd = describe(each, shape, f"{src}:{weights}:f32", tags[0], attr, impl, tags[1])
    check_matmul(pd, each, np.random.default_rng(0))


@pytest.mark.parametrize("impl", BF16)
@pytest.mark.parametrize(
    "arguments",
    [
        attention_harness.CASES["prefill"],
        attention_harness.problem(
            45, 333, (6, 2), 80, "bf16", value_size=22, batch=3, page=24, causal=True, window=290,
            mask=("bqk", "f16"), **attention_harness.ALL_OPTIONS,
        ),
    ],
    ids=["prefill", "everything"],
)  # fmt: skip
def test_attention(stream, rng, impl, arguments):
    for each in streams_for(stream, impl):
        pd = dnn.AttentionDesc(each.engine, **arguments, impl=impl)
        attention_harness.check_attention(pd, each, rng, arguments)


@pytest.mark.skipif(not shutil.which("clang-15"), reason="needs clang-15")
@pytest.mark.parametrize(
    ("types", "instruction"),
    [("bf16:bf16:f32", "tdpbf16ps"), ("u8:s8:s32", "tdpbusd"), ("s8:u4:s32", "tdpbsud")],
)
def test_amx_assembles_for_a_xeon(stream, types, instruction):
    facts = attrs.evolve(backend_of(stream.engine).facts, **SAPPHIRE_RAPIDS)
    lowering = lowerings_of(with_facts(describe(stream, (64, 512, 64), types, "ab"), facts))[0]
    (step,) = plan(lowering.selection.ranked[0], lowering.folded, facts)
    command = "clang-15 -x cl -cl-std=CL1.2 -target x86_64-linux-gnu -march=sapphirerapids -w -O2"
    listing = subprocess.run(
        [*command.split(), "-S", "-o", "-", "-"],
        input=step.launch.text.source,
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    used = re.findall(r"^\s+(ldtilecfg|tilerelease|tdp\w+)\s*(.*)", listing, re.MULTILINE)
    # AT&T's order: the weights, src, and the sums.
    products = [f"%tmm{6 + c % 2}, %tmm{4 + c // 2}, %tmm{c}" for c in range(4)]
    assert {operands for name, operands in used if name == instruction} == set(products)
    assert {name for name, _ in used} == {"ldtilecfg", "tilerelease", instruction}
