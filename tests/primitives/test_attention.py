"""Attention on every kernel that accepts it, against float64."""

import numpy as np
import pytest
from attention_harness import (
    CASES,
    attention,
    cache_scales,
    check_attention,
    check_every_kernel,
    check_results,
    every_kernel,
    poison_unused_slots,
    problem,
    random_inputs,
    with_runtime_extents,
)
from harness import execute, few_examples
from hypothesis import given
from hypothesis import strategies as st

import dnnpy as dnn
from dnnpy import RUNTIME, Attr, Quant
from dnnpy import MemoryDesc as Desc
from dnnpy._runtime.memory import memory_over
from dnnpy.post_ops import Binary, Eltwise

INT_MIN, INT_MAX = -(2**31), 2**31 - 1


@pytest.mark.parametrize("name", CASES)
def test_every_kernel(stream, rng, name):
    check_every_kernel(stream, rng, CASES[name])


@st.composite
def problems(draw):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    types = pick("f32", "f16", "bf16", "f16:f8_e5m2", "bf16:s8", "f32:f8_e4m3")
    kv_heads = pick(1, 2, 3)
    flags = {name: draw(st.booleans()) for name in ("ragged", "lengths", "sinks", "lse")}
    return problem(
        pick(1, 3, 17, 70), pick(1, 33, 130, 700), (kv_heads * pick(1, 2, 5), kv_heads),
        pick(64, 96, 256, 40, 7), types, pick(None, "acbd", "cabd"), batch=pick(1, 2, 5),
        value_size=pick(None, None, 32), page=pick(None, 16, 48), **flags,
        mask=pick(None, ("qk", "u8"), ("bhqk", "f32"), ("bk", "bf16")),
        causal=pick(False, True, "top_left"), window=pick(None, 1, 50), softcap=pick(None, 3.0),
        attr=cache_scales(pick(0, 0b10, 0b111)) if ":" in types else None,
    )  # fmt: skip


@few_examples(8)
@given(problems(), st.integers(0, 2**32), st.integers(0, 3))
def test_options_combine_freely(stream, arguments, seed, choice):
    pds = list(every_kernel(stream.engine, arguments))
    pd = pds[choice % max(1, len(pds) - 1)]
    check_attention(pd, stream, np.random.default_rng(seed), arguments)


def test_the_float64_model_agrees_with_torch(engine, rng):
    torch = pytest.importorskip("torch")
    arguments = problem(5, 9, causal="top_left")
    values = random_inputs(rng, dnn.AttentionDesc(engine, **arguments).args)
    tensors = (torch.from_numpy(values[name]) for name in ("query", "key", "value"))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *tensors, is_causal=True, enable_gqa=True
    )
    np.testing.assert_allclose(attention(values, arguments)["dst"][0], expected, atol=1e-12)


def test_runtime_extents_compile_nothing_after_create(engine, stream, rng):
    def sized(queries, keys, batch):
        options = {"ragged": True, "lengths": True, "causal": True, "page": 16}
        return problem(queries, keys, (4, 2), 64, "f16", batch=batch, **options)

    pd = dnn.AttentionDesc(engine, **with_runtime_extents(sized(1, 16, 1)))
    pd.create()
    built = engine.programs_built
    for shape in ((1, 1, 1), (3, 900, 3), (7, 40, 2), (200, 260, 4), (40, 3, 33)):
        check_attention(pd, stream, rng, sized(*shape))
    assert engine.programs_built == built
    assert "as the queries of a sequence near" in pd.explain()


def test_one_recording_serves_every_step(engine, stream, rng):
    arguments = CASES["decode"]
    pd = dnn.AttentionDesc(engine, **arguments)
    memories = {name: dnn.Memory(engine, desc) for name, desc in pd.args.items()}
    primitive = pd.create()
    with stream.record() as step:
        primitive.execute(stream, **memories)
    for lengths in ([0, 1], [64, 65], [1104, 513], [17, 1025]):
        values = random_inputs(rng, pd.args) | {"kv_lengths": np.array(lengths)}
        poison_unused_slots(values, pd.args, arguments)
        for name, memory in memories.items():
            memory.write(stream, values[name] * (np.nan if name in pd.outputs else 1))
        step(stream)
        results = {name: memories[name].numpy().astype(np.float64) for name in pd.outputs}
        check_results(pd, results, values, arguments)
        step(stream)
        np.testing.assert_array_equal(memories["lse"].numpy(), results["lse"])


@pytest.mark.sampled(1)
@pytest.mark.parametrize("queries", [1, 20])
def test_the_splits_of_few_long_rows_are_joined_in_every_call(engine, stream, rng, queries):
    arguments = problem(queries, 1500, (2, 1), 40, batch=1)
    for _ in range(2):
        check_attention(dnn.AttentionDesc(engine, **arguments), stream, rng, arguments)
    if counters := stream._queue.workspace(0, 0).split_k:
        assert not memory_over(engine, Desc((counters.size,), "u8"), counters, 0).numpy().any()


def test_bad_lengths_and_pages_are_clamped(engine, stream, rng):
    arguments = CASES["decode"]
    for pd in every_kernel(engine, arguments):
        values = random_inputs(rng, pd.args)
        pages = pd.args["key"].dims[0]
        values["block_table"][:, :4] = [-1, pages, INT_MAX, INT_MIN]
        values["kv_lengths"] = np.array([INT_MAX, INT_MIN])
        results = execute(pd, stream, values)
        values["block_table"] = values["block_table"].clip(0, pages - 1)
        values["kv_lengths"] = np.array([1104, 0])
        check_results(pd, results, values, arguments)


@pytest.mark.parametrize(
    ("offsets", "clamped"),
    [([INT_MIN, 7, 7, INT_MAX], [0, 7, 7, 45]), ([3, 9, 20, 31],) * 2, ([40, 2, -5, 50], None)],
)
def test_rows_outside_the_offsets_are_left_alone(engine, stream, rng, offsets, clamped):
    """Offsets that fall have no meaning, but `execute` still checks the guard bytes."""
    arguments = CASES["everything"]
    for pd in every_kernel(engine, arguments):
        values = random_inputs(rng, pd.args) | {"query_offsets": np.array(offsets)}
        results = execute(pd, stream, values)
        if clamped:
            check_results(pd, results, values | {"query_offsets": np.array(clamped)}, arguments)


def test_extreme_scores(engine, stream, rng):
    """Only -inf empties a row, large scores do not overflow, and NaN stays in its own row."""
    arguments = problem(5, 70, (1, 1), 64, "bf16", batch=1, mask=("qk", "f32"), lse=True)
    for pd in every_kernel(engine, arguments):
        values = random_inputs(rng, pd.args)
        values["mask"][0, 0, :2] = [[-np.inf], [np.finfo(np.float32).min]]
        values["query"][0, 0, 2] *= 2.0**14
        values["query"][0, 0, 3, 5] = np.nan
        results = execute(pd, stream, values)
        check_results(pd, results, values, arguments)
        dst = results["dst"][0, 0]
        assert (dst[0] == 0).all()
        assert results["lse"][0, 0, 0] == -np.inf
        np.testing.assert_allclose(dst[1], values["value"][0, 0].mean(axis=0), atol=0.01)
        assert np.isnan(dst).all(axis=1).tolist() == [False, False, False, True, False]


def test_zero_points_groups_and_the_epilogue(stream, rng):
    grouped = dict.fromkeys(("key", "value"), Quant(0b1111, (1, 8)))
    attr = Attr(
        scales={"query": Quant(0b110), "dst": Quant(), **grouped},
        zero_points={"key": Quant(0b10, dtype="u4")},
        post_ops=[Binary("mul", Desc((1, 4, 9, 24), "f16")), Eltwise("relu")],
    )
    check_every_kernel(stream, rng, problem(9, 40, size=24, types="f32:u4", attr=attr))


def test_sinks_and_lse_with_four_axes_in_f64(engine, stream, rng):
    arguments = problem(3, 5, types="f64", sinks=True, lse=True)
    four = {"sinks": Desc((1, 4, 1, 1), "f32"), "lse": Desc((2, 4, 3, 1), "f64", "acbd")}
    pd = dnn.AttentionDesc(engine, **arguments | four)
    values = random_inputs(rng, pd.args)
    results = execute(pd, stream, values)
    expected = attention(values | {"sinks": values["sinks"].ravel()}, arguments)
    np.testing.assert_allclose(results["dst"], expected["dst"][0], rtol=0, atol=1e-13)
    np.testing.assert_allclose(results["lse"][..., 0], expected["lse"][0], rtol=0, atol=1e-13)


def test_misaligned_buffers(engine, stream, rng):
    arguments = CASES["decode"]
    check_attention(dnn.AttentionDesc(engine, **arguments), stream, rng, arguments, misalign=1)


@pytest.mark.parametrize(("queries", "keys", "size"), [(3, 0, 8), (0, 3, 8), (2, 5, 520)])
def test_empty_and_very_wide_problems(stream, rng, queries, keys, size):
    check_every_kernel(stream, rng, problem(queries, keys, size=size, lse=True))


@pytest.mark.parametrize("queries", [1, 2**16])
def test_memory_does_not_grow_with_the_square(engine, queries):
    arguments = problem(queries, 2**16, (32, 8), 128, "bf16", attr=Attr(scratchpad="user"))
    for pd in every_kernel(engine, arguments):
        assert pd.args["scratchpad"].nbytes < 2**24


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": Desc((2, 4, 16), "f32")}, r"query has dims .* needs four"),
        ({"query": Desc((2, 3, 4, 16), "f32")}, "3 heads are not a multiple of 2"),
        ({"key": Desc((2, 2, 16, 5), "f32")}, r"key has dims .* query's head size"),
        ({"key": Desc((2, 2, 5, RUNTIME), "f32")}, "head size cannot be RUNTIME"),
        ({"value": Desc((2, 2, 6, 16), "f32")}, r"value has dims .* needs \(2, 2, 5, 16\)"),
        ({"dst": Desc((2, 4, 3, 8), "f32")}, r"dst has dims .* needs \(2, 4, 3, 16\)"),
        ({"mask": Desc((3, 5), "f32")}, r"mask has dims .* needs \(2, 4, 3, 5\)"),
        ({"mask": Desc((1, 1, 3, 4), "f32")}, r"mask has dims .* needs \(1, 1, 3, 5\)"),
        ({"mask": Desc((1, 1, 3, 5), "s32")}, "or u8 with 1 = attend"),
        ({"kv_lengths": Desc((2,), "s64")}, "kv_lengths is s64, but must be s32"),
        ({"kv_lengths": Desc((3,), "s32")}, "key gives B = 2"),
        ({"block_table": Desc((3, 4), "s32")}, "block_table gives B = 3"),
        ({"query_offsets": Desc((2,), "s32")}, r"\[B \+ 1\]"),
        ({"query_offsets": Desc((3,), "s32")}, r"\[1, H, total, D\]"),
        ({"sinks": Desc((2,), "f32")}, "one for each query head"),
        ({"lse": Desc((2, 4), "f32")}, r"lse has dims .* needs \(2, 4, 3\)"),
        ({"causal": "left"}, "not one of bottom_right, top_left"),
        ({"window": 0}, "window=0"),
        ({"softcap": -1}, "softcap=-1"),
        ({"scale": float("inf")}, "scale=inf"),
        ({"attr": Attr(dropout=True)}, "no dropout"),
        ({"attr": Attr(scales={"src": Quant()})}, "takes scales for query, key, value"),
    ],
)
def test_errors_name_the_cause(engine, change, message):
    with pytest.raises(dnn.Error, match=message):
        dnn.AttentionDesc(engine, **problem(3, 5) | change)


def test_a_call_with_runtime_extents_is_checked(engine, stream):
    options = {"ragged": True, "lengths": True, "causal": True, "page": 16}
    arguments = problem(3, 16, (4, 2), 64, "f16", **options)
    primitive = dnn.AttentionDesc(engine, **with_runtime_extents(arguments)).create()
    descs = {**dnn.AttentionDesc(engine, **arguments).args, "kv_lengths": Desc((1,), "s32")}
    with pytest.raises(dnn.InvalidArguments, match="kv_lengths has dims"):
        primitive.execute(stream, **{name: dnn.Memory(engine, d) for name, d in descs.items()})


def test_the_verbose_line_has_the_options_and_benchdnns_shapes(engine, caplog, request):
    request.addfinalizer(lambda: dnn.set_verbose("none"))
    dnn.set_verbose("profile_create")
    pd = dnn.AttentionDesc(engine, **CASES["odd sizes"])
    pd.create()
    line = caplog.messages[-1]
    assert f",sdpa,{pd.impl},forward_inference,query:f32:" in line
    assert ",causal:top_left window:9,2x3x37x13:2x3x13x21:2x3x21x22," in line
