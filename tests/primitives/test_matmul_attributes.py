"""Dropout, rounding, dynamic scales and the modes, on data whose sums are exact in any order."""

import math
from random import Random

import ml_dtypes
import numpy as np
import pytest
from harness import execute, rounded
from hypothesis import given, note
from matmul_harness import (
    SEEDS,
    assert_every_kernel_gives,
    assert_main_kernels_give,
    main_kernels,
    matmul,
    run,
    unshrunk,
)
from random_matmuls import random_desc

import dnnpy as dnn
from dnnpy import RUNTIME, Attr, Dropout, Quant
from dnnpy import MemoryDesc as Desc
from dnnpy.post_ops import Binary, Eltwise, Sum


def philox(seed, offset, index):
    """Philox4x32-10, in Python's own integers."""
    word = 2**32
    offset, seed, first = offset % word**2, seed % word**2, index - index % 4
    c, key = [offset % word, offset // word, first % word, first // word], divmod(seed, word)[::-1]
    for _ in range(10):
        a, b = divmod(0xD2511F53 * c[0], word), divmod(0xCD9E8D57 * c[2], word)
        c = [b[0] ^ c[1] ^ key[0], b[1], a[0] ^ c[3] ^ key[1], a[1]]
        key = (key[0] + 0x9E3779B9) % word, (key[1] + 0xBB67AE85) % word
    return c[index % 4]


def kept(dims, probability, seed, offset=0):
    draws = np.array([philox(seed, offset, index) for index in range(math.prod(dims))])
    return draws.reshape(dims) > float(np.float32(probability)) * (2**32 - 1)


def dynamically_quantized(values, dtype, mode, groups):
    """The scales and dst, group by group."""
    largest = float(ml_dtypes.finfo(dnn.DType(dtype).numpy).max)
    magnitudes = np.abs(values)
    for axis, size in zip((-2, -1), groups, strict=True):
        magnitudes = np.maximum.reduceat(magnitudes, range(0, values.shape[axis], size), axis)
    if mode == "dynamic_mx":
        with np.errstate(divide="ignore"):
            exponents = np.floor(np.log2(magnitudes)) - math.floor(math.log2(largest))
        scales = 2.0 ** np.maximum(exponents, -127)
    else:
        scales = rounded(np.clip(magnitudes / largest, 0.125, 448), "f8_e4m3")
    rows, columns = values.shape[-2:]
    each = scales.repeat(groups[0], -2).repeat(groups[1], -1)[..., :rows, :columns]
    scaled = np.float32(values) * (1 / np.float32(each))
    return {"dst_scales": scales, "dst": rounded(np.clip(scaled, -largest, largest), dtype)}


def small_integers(rng, problem):
    return {name: rng.integers(-4, 5, problem[name].dims) for name in ("src", "weights")}


def test_the_reference_generator_gives_onednns_draws():
    draws = [f"{philox(12345678, 1, index):08x}" for index in range(6)]
    assert draws == "36271262 18454275 37650bc1 e823166e 0fc7894e 7bac5ef7".split()


def test_dropout_follows_the_bias_and_precedes_the_post_ops(stream, rng):
    dims, seed, offset = (2, 3, 24), -(2**40) - 5, 2**33 + 1
    dropout = Dropout(Desc(dims, "u8", "acb"), use_offset=True)
    problem = matmul(
        "2x3x16:1x16x24", "f16:f16:f32", ":any:", Desc((1, 1, 1), "f32"),
        dropout=dropout, post_ops=[Eltwise("linear", 1, 3)],
    )  # fmt: skip
    values = small_integers(rng, problem) | {"bias": 0.5}
    values |= {"dropout_probability": 0.75, "dropout_seed": seed, "dropout_offset": offset}
    keep = kept(dims, 0.75, seed, offset)
    dst = (values["src"] @ values["weights"] + 0.5) * keep * 4 + 3
    assert_main_kernels_give(stream, problem, values, dst=dst, dropout_mask=keep)


def test_dropout_at_the_edges_of_its_threshold(stream):
    pd = dnn.MatmulDesc(stream.engine, **matmul("8x1:1x64", dropout=True), impl="ref")
    # A draw below 2^24 lies exactly on the threshold of an f32 probability.
    least = min(philox(1, 0, index) for index in range(512))
    assert least < 2**24
    for probability in (0, 1, 0.3, *((least + step) / 2**32 for step in (-1, 0, 1))):
        dst = run(pd, stream, src=1, weights=1, dropout_probability=probability, dropout_seed=1)
        factor = 0 if probability == 1 else 1 / (1 - np.float32(probability))
        np.testing.assert_allclose(dst["dst"], kept((8, 64), probability, 1) * factor, rtol=4e-7)


@pytest.mark.parametrize(
    ("dtype", "below", "above"),
    [("f16", 1, 1 + 2**-10), ("bf16", -3, -3 + 2**-6), ("f8_e5m2", 0, 2**-16),
     ("f4_e2m1", 4, 6), ("s8", -6, -5)],
)  # fmt: skip
def test_stochastic_rounding_comes_last_and_has_no_bias(stream, dtype, below, above):
    attr = {"rounding": "stochastic", "post_ops": [Eltwise("linear", 4)]}
    problem = matmul("100x1:1x100", f"f32:f32:{dtype}", scales={"dst": Quant()}, **attr)
    pd = dnn.MatmulDesc(stream.engine, **problem, impl="ref")

    def results(value, seed):
        return run(pd, stream, src=value, weights=1, dst_scales=4, rounding_seed=seed)["dst"]

    for share in (0, 0.125, 0.75):
        dst = results(below + share * (above - below), 7)
        assert set(dst.flat) <= {below, above}
        assert abs((dst == above).mean() - share) <= 4 * math.sqrt(share * (1 - share) / dst.size)
    middle = (below + above) / 2
    np.testing.assert_array_equal(results(middle, 7), results(middle, 7))
    assert 0.45 < (results(middle, 7) == results(middle, -8)).mean() < 0.55
    info = ml_dtypes.iinfo if dtype == "s8" else ml_dtypes.finfo
    assert set(results(3.4e38, 7).flat) == {float(info(pd.args["dst"].dtype.numpy).max)}


@pytest.mark.parametrize(
    ("mode", "dtype", "group"),
    [("dynamic_mx", "f8_e4m3", 32), ("dynamic_mx", "f8_e5m2", 32), ("dynamic_mx", "f4_e2m1", 32),
     ("dynamic_fp", "f4_e2m1", 16)],
)  # fmt: skip
def test_dynamic_scales_over_the_whole_range_with_a_partial_group(stream, rng, mode, dtype, group):
    attr = {"scales": {"dst": Quant(7, mode=mode)}, "post_ops": [Eltwise("linear", -1)]}
    problem = matmul("2x4x1:1x1x72", f"f32:f32:{dtype}", **attr)
    src = np.reshape([0, 2.0**-125, 2.0**-20, 0.25, 1, 3, 2.0**9, 2.0**100], (2, 4, 1))
    weights = rng.integers(-63, 64, (1, 1, 72))
    results = run(dnn.MatmulDesc(stream.engine, **problem), stream, src=src, weights=weights)
    for name, wanted in dynamically_quantized(-(src @ weights), dtype, mode, (1, group)).items():
        np.testing.assert_array_equal(results[name], wanted, name)


def test_dynamic_scales_and_dropout_with_runtime_rows(stream, rng):
    def descs(batch, rows):
        return matmul("1x1x8:1x8x40") | {
            "src": Desc((batch, rows, 8), "f32"),
            "dst": Desc((batch, rows, 40), "f4_e2m1"),
            "attr": Attr({"dst": Quant(7, (2, 32), mode="dynamic_mx")}, dropout=True),
        }

    pd = dnn.MatmulDesc(stream.engine, **descs(RUNTIME, RUNTIME), impl="ref")
    for batch, rows in ((3, 1), (2, 5), (1, 4)):
        values = small_integers(rng, descs(batch, rows))
        exact = values["src"] @ values["weights"] * kept((batch, rows, 40), 0.5, 3) * 2
        actual = dnn.MatmulDesc(stream.engine, **descs(batch, rows), impl="ref").args
        values |= {"dropout_probability": [[[0.5]]], "dropout_seed": [[[3]]]}
        results = execute(pd, stream, values, actual)
        for name, wanted in dynamically_quantized(exact, "f4_e2m1", "dynamic_mx", (2, 32)).items():
            np.testing.assert_array_equal(results[name], wanted, name)


@unshrunk(2)
@given(SEEDS)
def test_no_kernel_layout_or_fold_changes_a_draw_or_a_dynamic_scale(stream, seed):
    random = Random(seed)
    batch, m, k, n = map(random.choice, ((1, 2, 3), (1, 4, 17, 70), (16, 64, 528), (5, 32, 136)))
    types = random.choice(("f32:f32", "f16:f16", "bf16:s4", "s8:s8", "f8_e4m3:f8_e4m3"))
    dims, dtype = (batch, m, n), random.choice(("f8_e4m3", "f8_e5m2", "f4_e2m1"))
    mode = random.choice(("dynamic_mx", "dynamic_fp", None))
    groups = random.choice(((1, 32), (1, 16), (2, 8)))
    attr = {"scales": {"dst": Quant(7, groups, mode=mode)}} if mode else {"rounding": "stochastic"}
    problem = matmul(
        f"{batch}x{m}x{k}:{random.choice((1, batch))}x{k}x{n}", f"{types}:{dtype}", ":any:",
        dropout=Dropout(random_desc(random, dims, "u8")), **attr,
    )  # fmt: skip
    values = small_integers(np.random.default_rng(seed), problem)
    values |= {"dropout_probability": 0.5, "dropout_seed": seed}
    keep = kept(dims, 0.5, seed)
    exact = values["src"] @ values["weights"] * keep * 2.0
    if mode:
        expected = dynamically_quantized(exact, dtype, mode, groups)
    else:
        values["rounding_seed"] = 5
        descs = Desc(dims, "f32"), Desc(dims, dtype)
        rounding = dnn.ReorderDesc(stream.engine, *descs, Attr(**attr))
        expected = run(rounding, stream, src=exact, rounding_seed=5)
    problem["dst"] = random_desc(random, dims, dtype)
    note(repr(problem))
    assert_main_kernels_give(stream, problem, values, dropout_mask=keep, **expected)


def test_single_values_may_be_numbers_and_change_with_each_call(stream):
    attr = {
        "scales": {"src": Quant(), "weights": Quant(dtype="bf16"), "dst": Quant(dtype="e8m0")},
        "zero_points": {"src": Quant(), "weights": Quant(dtype="s4"), "dst": Quant(dtype="f16")},
        "post_ops": [Binary("add", Desc((1, 1), "s8"))],
    }
    for pd in main_kernels(stream.engine, matmul("2x32:32x8", "u8:s8:f32", ":any:", **attr)):
        args = {
            name: dnn.Memory.from_numpy(stream.engine, np.ones(pd.args[name].dims), pd.args[name])
            for name in ("src", "weights", "dst")
        }
        for scale, zero in ((0.5, -3), (np.float16(4), np.int8(7))):
            numbers = {f"{name}_scales": scale for name in args}
            numbers |= {f"{name}_zero_points": zero for name in args}
            pd.create().execute(stream, **args, **numbers, post_op_0=zero)
            s, z = float(scale), int(zero)
            expected = (32 * (s * (1 - z)) ** 2 + z) / s + z
            np.testing.assert_array_equal(args["dst"].numpy(), expected, pd.impl)


def test_precomputed_reductions_are_trusted(stream):
    zero_points = {"src": Quant(), "weights": Quant(1, (32, 1))}
    attr = {"zero_points": zero_points, "precomputed_reductions": Quant(3, (1, 32))}
    values = {"src": 3, "src_zero_points": 1, "weights": 5, "weights_zero_points": [[2], [4]]}
    values["src_reductions"] = [[96, 96], [96, 95]]
    problem = matmul("2x64:64x8", "s8:u8:s32", **attr)
    assert_every_kernel_gives(stream, problem, values, dst=[[256], [260]])


def test_integer_sums_beyond_f32_are_exact(stream):
    values = {"src": 255, "weights": np.resize([127] * 1023 + [126], (16, 1024)).T}
    problem = matmul("3x1024:1024x16", "u8:s8:s32", ":any:")
    assert_every_kernel_gives(stream, problem, values, dst=255 * (127 * 1024 - 1))


def test_integer_sums_beyond_s32_do_not_wrap(stream):
    """33,025 such products fit s32."""
    values, problem = {"src": 255, "weights": 255}, matmul("2x33026:33026x8", "u8:u8:f32")
    expected = np.float32(33026 * 255**2)
    assert_every_kernel_gives(stream, problem, values, dst=expected)

    late = {"src": Desc((2, RUNTIME), "u8"), "weights": Desc((RUNTIME, 8), "u8")}
    actual = {name: problem[name] for name in late}
    values = {name: np.full(desc.dims, 255) for name, desc in actual.items()}
    result = execute(dnn.MatmulDesc(stream.engine, **problem | late), stream, values, actual)
    np.testing.assert_array_equal(result["dst"], expected)


def test_f64_keeps_its_precision_through_the_epilogue(stream):
    if not stream.engine._backend.facts.has_f64:
        pytest.skip("needs cl_khr_fp64")
    tiny = 2.0**-40
    problem = matmul("2x8:8x8", "f64:f64:f64", post_ops=[Eltwise("linear", 1, tiny), Sum()])
    values = {"src": 1 + tiny, "weights": 1, "dst": 1 + tiny}
    assert_every_kernel_gives(stream, problem, values, dst=9 + 10 * tiny)


def test_strict_fpmath_narrows_no_f32(stream):
    values = {"src": np.eye(32) * (1 + 2.0**-11), "weights": 1 + 2.0**-12}
    problem = matmul("32x32:32x32", tags=":any:", fpmath="strict")
    assert_every_kernel_gives(stream, problem, values, dst=(1 + 2.0**-11) * (1 + 2.0**-12))


@pytest.mark.parametrize(
    "mode",
    [*({"fpmath": mode} for mode in ("tf32", "f16", "bf16", "any")),
     *({"accumulation": mode} for mode in ("relaxed", "any", "f32", "f16", "s32")),
     {"deterministic": True}],
    ids=str,
)  # fmt: skip
def test_every_mode_keeps_small_integers_exact(stream, rng, mode):
    problem = matmul("32x32:32x32", tags=":any:", **mode)
    values = small_integers(rng, problem)
    assert_every_kernel_gives(stream, problem, values, dst=values["src"] @ values["weights"])


def test_a_user_scratchpad_is_what_the_primitive_works_in(stream):
    """A 4-bit dst is always staged there."""
    engine, shapes, types = stream.engine, "3x2:2x8", "f32:f32:s4"
    assert "scratchpad" not in dnn.MatmulDesc(engine, **matmul(shapes, types)).args
    pd = dnn.MatmulDesc(engine, **matmul(shapes, types, scratchpad="user"))
    args = {name: dnn.Memory.from_numpy(engine, np.ones(d.dims), d) for name, d in pd.args.items()}
    pd.create().execute(stream, **args)
    np.testing.assert_array_equal(args["dst"].numpy(), 2)
    assert (args["scratchpad"].numpy() != 1).sum() >= 4 * 3 * 8
    with pytest.raises(dnn.InvalidArguments, match=r"scratchpad is .* but needs \d+ dense bytes"):
        pd.create().execute(stream, **args | {"scratchpad": dnn.Memory(engine, Desc((8,), "u8"))})
