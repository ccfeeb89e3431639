"""The CPU gemm kernels against float64 numpy, at the edges of their tiles, blocks and groups."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from cpu_harness import describe, older_cpu, quantized
from harness import check_matmul, dequantized, execute, few_examples, random_arguments
from hypothesis import given
from hypothesis import strategies as st

import dnnpy as dnn
from dnnpy import RUNTIME, Attr, Quant
from dnnpy import MemoryDesc as Desc
from dnnpy.cpu.gemm.tiles import Blocking, is_zen4
from dnnpy.post_ops import Binary, Eltwise, Sum

STREAM, BLOCKED = "cpu:gemm:stream", "cpu:gemm:blocked"


def check_rows(pd, stream, rng, m):
    """Runs a descriptor whose M is RUNTIME."""
    descs = {name: Desc((m, pd.args[name].dims[1]), pd.args[name].dtype) for name in ("src", "dst")}
    check_matmul(pd, stream, rng, descs)


@pytest.mark.parametrize(
    ("impl", "shape", "types", "tag", "attr"),
    [
        (STREAM, (1, 576, 1100), "f32:u4:f32", "any", quantized((128, 1))),
        (STREAM, (2, 4300, 45), "f16:s4:f16", "any", quantized((24, 1), "f32", None)),
        (STREAM, (7, 523, 72), "bf16:u4:bf16", "any", quantized((), "bf16", "f16", 0b10)),
        (STREAM, (21, 96, 64), "f32:s4:f32", "any", quantized((32, 4), "e8m0", "s8")),
        (STREAM, (3, 4200, 43), "f32:s8:f32", "any", quantized((100, 1), "f32", "s32")),
        (STREAM, (2, 70, 40), "f32:u4:f32", "any", quantized((7, 1))),
        (STREAM, (1, 50, 2104), "f16:f16:f32", "ab", None),
        (STREAM, (4, 70, 160), "f32:s4:f32", "ab", quantized((24, 1), "f16", "s4")),
        (STREAM, (2, 96, 48), "bf16:f4_e2m1:f32", "any", quantized((32, 1), "e8m0", None)),
        (BLOCKED, (395, 300, 421), "f32:f32:f32", "ab", None),
        (BLOCKED, (1, 523, 45), "f32:f32:f32", "ba", None),
        (BLOCKED, (40, 267, 70), "f16:bf16:bf16", "any", None),
        (BLOCKED, (140, 603, 45), "f16:u4:f32", "any", quantized((96, 1))),
        (BLOCKED, (5, 8, 64), "f32:s4:f32", "any", quantized((), "f32", None, 0)),
        (BLOCKED, (8, 288, 37), "f32:s4:f32", "ba", quantized((64, 1), "f32", "f32")),
        (BLOCKED, (3, 67, 37), "f32:u4:f32", "ab", quantized((20, 3))),
        (BLOCKED, (2, 300, 24), "f32:u8:f32", "ba", quantized((50, 1), "f32", "u8")),
        (BLOCKED, (19, 40, 3), "f16:f8_e5m2:f16", "any", None),
    ],
)
def test_dispatch_and_values(stream, rng, impl, shape, types, tag, attr):
    pd = describe(stream, shape, types, tag, attr)
    assert pd.impl == impl
    check_matmul(pd, stream, rng)


@pytest.mark.parametrize("impl", [STREAM, BLOCKED])
def test_transposed_and_misaligned_operands(stream, rng, impl):
    pd = describe(stream, (7, 75, 40), "f16:f32:f32", "ab", impl=impl, src_tag="ba")
    check_matmul(pd, stream, rng, misalign=1)


@pytest.mark.parametrize("shape", [(49, 300, 131), (1, 7, 64), (400, 129, 450)])
def test_packed_floats_are_multiplied_where_they_lie(stream, rng, shape):
    check_matmul(describe(stream, shape, "f16:f32:f32", impl=BLOCKED), stream, rng, misalign=1)


def test_packed_nibbles_may_start_at_any_byte(stream, rng):
    check_matmul(
        describe(stream, (2, 64, 64), "f32:u4:f32", attr=quantized()), stream, rng, None, 1
    )


def test_one_packed_copy_serves_every_m(stream, rng):
    pd = describe(stream, (RUNTIME, 200, 72), "f32:u4:f32", attr=quantized((64, 1)))
    for m in (1, 2, 3, 4, 5, 6, 7, 15, 17, 32, 33, 128, 200):
        check_rows(pd, stream, rng, m)
    for m in (1, 500):
        fixed = describe(stream, (m, 200, 72), "f32:u4:f32", attr=quantized((64, 1)))
        assert fixed.args["weights"] == pd.args["weights"]


@pytest.mark.parametrize("impl", [STREAM, BLOCKED])
def test_batches_broadcast_and_post_ops_apply(stream, rng, impl):
    operand = Desc((2, 1, 5, 43), "f16")
    post_ops = [Sum(0.5), Eltwise("swish", alpha=1.0), Binary("mul", operand)]
    pd = dnn.MatmulDesc(
        stream.engine,
        src=Desc((2, 1, 5, 72), "f32"),
        weights=Desc((1, 3, 72, 43), "u4", "any"),
        dst=Desc((2, 3, 5, 43), "f32"),
        bias=Desc((1, 1, 1, 43), "f32"),
        attr=quantized(mask=0b1110, post_ops=post_ops),
        impl=impl,
    )
    check_matmul(pd, stream, rng)


def test_attention_over_a_growing_cache(stream, rng):
    heads, width, capacity = 3, 64, 400

    def scores(length):
        keys = Desc((heads, width, length), "f16", strides=(capacity * width, 1, width))
        queries, dst = Desc((heads, 2, width), "f32"), Desc((heads, 2, length), "f32")
        return {"src": queries, "weights": keys, "dst": dst}

    def mixture(length):
        values = Desc((heads, length, width), "f16", strides=(capacity * width, width, 1))
        shares, dst = Desc((heads, 2, length), "f32"), Desc((heads, 2, width), "f32")
        return {"src": shares, "weights": values, "dst": dst}

    for product, impl in ((scores, BLOCKED), (mixture, STREAM)):
        pd = dnn.MatmulDesc(stream.engine, **product(RUNTIME))
        assert pd.impl == impl
        for length in (1, 7, 8, 33, capacity):
            check_matmul(pd, stream, rng, product(length))


@pytest.mark.parametrize(
    ("impl", "types", "tag"),
    [
        (STREAM, "u8:s8:s32", "any"),
        (BLOCKED, "u8:s8:s32", "any"),
        (BLOCKED, "s8:u8:s32", "ba"),
        (BLOCKED, "s8:s4:s32", "any"),
    ],
)
@pytest.mark.parametrize("zero_type", ["u8", "s32"])
def test_integer_sums_are_exact_beyond_f32(stream, rng, impl, types, tag, zero_type):
    zero_points = {"src": Quant(dtype=zero_type), "weights": Quant(mask=0b10, dtype=zero_type)}
    pd = describe(stream, (7, 5003, 43), types, tag, Attr(zero_points=zero_points), impl)
    values = random_arguments(rng, pd.args)
    values["src_zero_points"][...] = 255 if zero_type == "u8" else -2000
    if zero_type == "u8":
        values["weights_zero_points"] = rng.integers(200, 256, (1, 43))
    expected = dequantized(values, pd.attr, "src") @ dequantized(values, pd.attr, "weights")
    assert 2**24 < np.abs(expected).max() < 2**31
    np.testing.assert_array_equal(execute(pd, stream, values)["dst"], expected)


@pytest.mark.parametrize("impl", [STREAM, BLOCKED])
@pytest.mark.parametrize("groups", [(), (1, 32)])
def test_scaled_integers(stream, rng, impl, groups):
    src_scales = Quant(mask=0b11 if groups else 0b01, groups=groups)
    attr = Attr(scales={"src": src_scales, "weights": Quant(mask=0b10)})
    check_matmul(describe(stream, (3, 300, 43), "s8:s8:f32", "any", attr, impl), stream, rng)


@pytest.mark.parametrize(
    ("impl", "types", "facts"),
    [
        (BLOCKED, "f32:u4:f32", {}),
        (STREAM, "f32:u4:f32", {}),
        (STREAM, "bf16:u4:f32", {}),
        (STREAM, "bf16:s4:f32", {}),
        (STREAM, "f32:u4:f32", {"cpu_features": frozenset()}),
        (STREAM, "f32:s4:f32", {"cpu_features": frozenset()}),
        (STREAM, "f32:u4:f32", {"vector_width": 8}),
        (STREAM, "f32:s4:f32", {"vector_width": 8}),
    ],
    ids=str,
)
def test_activations_of_every_size_meet_4_bit_weights(stream, rng, impl, types, facts):
    """Each way to decode nibbles that this CPU can run, at the accuracy of f32 sums."""
    stream = older_cpu(stream, **facts)
    sizes = 2.0 ** np.array([0, 0, *range(-120, 121, 4)])[:, None]
    pd = describe(stream, (len(sizes), 100, 40), types, attr=quantized(), impl=impl)
    values = random_arguments(rng, pd.args)
    src = (values["src"] * sizes).astype(pd.args["src"].dtype.numpy).astype(np.float64)
    src[0, 9], src[1, 70] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = (src[:, :, None] * dequantized(values, pd.attr, "weights")).sum(axis=1)
    assert np.isinf(expected[0]).any()
    result = execute(pd, stream, {**values, "src": src})["dst"]
    np.testing.assert_allclose(result / sizes, expected / sizes, rtol=0, atol=2e-5)


def test_a_caller_that_flushes_subnormals_changes_nothing(stream, rng):
    torch = pytest.importorskip("torch")
    pd = describe(stream, (1, 576, 1100), "f32:u4:f32", attr=quantized((128, 1)))
    torch.set_flush_denormal(True)
    try:
        check_matmul(pd, stream, rng)
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("fpmath", ["tf32", "bf16"])
def test_activations_are_rounded_only_as_fpmath_allows(stream, rng, fpmath):
    pd = describe(stream, (3, 100, 40), "f32:u4:f32", attr=quantized(fpmath=fpmath))
    values = random_arguments(rng, pd.args)
    src = values["src"]
    if fpmath == "bf16" and is_zen4(stream.engine._backend.facts):
        src = src.astype(dnn.DType.bf16.numpy).astype(np.float64)
    expected = src @ dequantized(values, pd.attr, "weights")
    np.testing.assert_allclose(execute(pd, stream, values)["dst"], expected, rtol=0, atol=2e-5)


def test_scaled_bf16_activations_keep_their_digits(stream, rng):
    attr = Attr(scales={"src": Quant(mask=0b11, groups=(1, 32))})
    pd = describe(stream, (2, 64, 64), "bf16:s4:f32", attr=attr, impl=STREAM)
    check_matmul(pd, stream, rng)


@given(*[st.integers(1, most) for most in (5000, 200_000, 40, 256)], st.sampled_from([8, 16]))
def test_tiles_fit_their_arrays_and_occupy_the_cores(m, n, batch, cores, width):
    facts = SimpleNamespace(compute_units=cores, vector_width=width)
    blocking = Blocking(height=6, max_rows=192, max_columns=384, depth=256, facts=facts)
    rows, columns = blocking.tile(SimpleNamespace(m=m, n=n, k=2**16, batch=batch, is_ragged=False))
    assert rows in range(6, 193, 6)
    assert columns in range(4 * width, 385, 4 * width)
    tiles = batch * math.ceil(m / rows) * math.ceil(n / columns)
    assert tiles >= min(cores, batch * math.ceil(n / (4 * width))) / 2


def test_results_repeat_bit_for_bit(stream, rng):
    pd = describe(stream, (203, 300, 421), "f32:f32:f32", "ab")
    values = random_arguments(rng, pd.args)
    np.testing.assert_array_equal(*(execute(pd, stream, values)["dst"] for _ in range(2)))


@few_examples(30)
@given(st.data())
def test_random_problems(stream, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    shape = [data.draw(st.integers(1, most)) * pick(1, 8) for most in (12, 80, 60)]
    src = pick("f32", "f16", "bf16", "s8", "u8")
    weights = pick("u4", "s4", "u8", "s8", "f32", "f16", "bf16", "f8_e4m3", "f4_e2m1")
    groups = pick(8, 32, 13, 128, 1000), pick(1, 1, 5, 16)
    zero_points = pick(None, "u4", "s8", "s32", "f16") if weights[0] in "su" else None
    attr = quantized(groups, pick(None, "f32", "bf16"), zero_points)
    problem = shape, f"{src}:{weights}:f32", pick("any", "any", "ab", "ba", "BA8a16b"), attr
    src_tag = pick("ab", "ba")
    impls = describe(stream, *problem, src_tag=src_tag).impls
    assert BLOCKED in impls
    for impl in (name for name in impls if name in (STREAM, BLOCKED)):
        pd = describe(stream, *problem, impl, src_tag)
        check_matmul(pd, stream, np.random.default_rng(0))
