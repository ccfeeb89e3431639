"""XMX attention, run with its built-ins emulated on Intel's CPU runtime."""

from random import Random

import numpy as np
import pytest
from attention_harness import (
    CASES,
    attention,
    cache_scales,
    poison_unused_slots,
    problem,
    random_inputs,
    with_runtime_extents,
)
from harness import assert_within, execute
from hypothesis import given, note
from matmul_harness import SEEDS, unshrunk
from xmx_harness import emulator, no_breach  # noqa: F401

import dnnpy as dnn

IMPLS = ("xmx8", "xmx16")
XMX_CASES = CASES | {
    "odd sizes": problem(
        37, 21, (3, 3), 13, "f16", "abdc", value_size=22, causal="top_left", window=9, lse=True
    ),
    "wide heads": problem(40, 70, (2, 1), 192, "f16", batch=1, value_size=200, causal=True),
}  # fmt: skip


def check(pd, stream, rng, arguments, misalign=0):
    """The matrix engines take the weights, and a dequantized cache, in query's type."""
    descs = dict(dnn.AttentionDesc(pd.engine, **arguments).args)
    values = random_inputs(rng, descs)
    poison_unused_slots(values, descs, arguments)
    expected = attention(values, arguments, {"f16": 11, "bf16": 8}[descs["query"].dtype])
    for name, result in execute(pd, stream, values, descs, misalign).items():
        attr = pd.attr if name == "dst" else dnn.Attr()
        assert_within(result, *expected[name], values, attr, descs[name].dtype)


@pytest.mark.parametrize(
    ("name", "impl"),
    [
        ("prefill", "xmx16"),
        ("decode", "xmx8"),
        ("everything", "xmx8"),
        ("everything", "xmx16"),
        ("fp8 decode", "xmx16"),
        ("odd sizes", "xmx8"),
        ("wide heads", "xmx8"),
    ],
)
@pytest.mark.sampled(4)
def test_cases(engine, stream, rng, name, impl):
    arguments = XMX_CASES[name]
    check(dnn.AttentionDesc(emulator(engine, 512), **arguments, impl=impl), stream, rng, arguments)


def test_runtime_extents(engine, stream, rng):
    shapes = [problem(q, k, types="f16", causal=True) for q, k in ((1, 300), (3, 7), (140, 65))]
    pd = dnn.AttentionDesc(emulator(engine, 16), **with_runtime_extents(shapes[0]), impl="xmx8")
    for arguments in shapes:
        check(pd, stream, rng, arguments)


def random_problem(random):
    def maybe(*choices):
        return random.choice(choices) if random.random() < 0.4 else None

    half = random.choice(("f16", "bf16"))
    cache = maybe("s8", "u8", "f8_e4m3", "s4")
    is_shifted = cache == "u8"
    attr = cache and cache_scales(
        random.choice((0, 0b10, 0b111)),
        zero_points=dict.fromkeys(("key", "value") * is_shifted, dnn.Quant(dtype="u8")),
    )
    options = {
        "value_size": maybe(8, 20, 136), "page": maybe(5, 16), "ragged": maybe(True),
        "lengths": maybe(True), "sinks": maybe(True), "lse": maybe(True), "attr": attr,
        "mask": maybe(("bhqk", "f32"), ("qk", half), ("bk", "u8")), "softcap": maybe(3.0),
        "causal": maybe(True, "top_left"), "window": maybe(1, 40), "scale": maybe(-0.2),
    }  # fmt: skip
    return problem(
        random.choice((1, 9, 33, 150)),
        random.choice((1, 31, 64, 200, 600)),
        random.choice(((1, 1), (4, 2), (3, 1))),
        random.choice((16, 24, 50, 64, 128)),
        f"{half}:{cache or half}",
        random.choice((None, "acbd", "abdc")),
        **{name: value for name, value in options.items() if value},
    )


@pytest.mark.parametrize("impl", IMPLS)
@unshrunk(2)
@given(seed=SEEDS)
def test_any_problem_equals_float64(engine, stream, impl, seed):
    random = Random(f"{impl}{seed}")
    arguments = random_problem(random)
    note(repr(arguments))
    pd = dnn.AttentionDesc(emulator(engine, random.choice((1, 512))), **arguments, impl=impl)
    check(pd, stream, np.random.default_rng(seed), arguments, random.choice((0, 0, 0, 1)))
