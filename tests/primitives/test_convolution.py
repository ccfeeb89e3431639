"""Convolution and deconvolution on every kernel that takes them, against torch in float64."""

import warnings

import numpy as np
import pytest
from convolution_harness import CONV, DECONV, check_convolution, problem
from harness import few_examples
from hypothesis import given
from hypothesis import strategies as st

import dnnpy as dnn
from dnnpy import RUNTIME, Attr, Quant
from dnnpy import MemoryDesc as Desc
from dnnpy.post_ops import Binary, Eltwise, Glu, Prelu, Sum


def check_every_kernel(stream, rng, kind, arguments):
    for impl in kind(stream.engine, **arguments).impls:
        try:
            check_convolution(kind(stream.engine, **arguments, impl=impl), stream, rng, arguments)
        except AssertionError as error:
            error.add_note(f"kernel: {impl}")
            raise


def quantized(weights_mask, src_mask=0):
    scales = {"src": Quant(), "weights": Quant(weights_mask), "dst": Quant(0b10)}
    return {"scales": scales, "zero_points": {"src": Quant(src_mask), "dst": Quant()}}


FUSED = [Sum(), Eltwise("relu"), Binary("mul", Desc((2, 72, 1, 1), "f16")), Prelu(0b10)]
CASES = {
    "3x3, fused": problem(
        CONV, 2, (32, 72), (9, 11), (3, 3), "bf16:bf16:bf16", padding=1, bias=True, post_ops=FUSED
    ),
    "stem": problem(
        CONV, 1, (3, 16), (23, 20), (7, 7), "f16:f16:f16", "abcd:abcd:abcd", strides=2, padding=3
    ),
    "pointwise": problem(CONV, 3, (24, 40), (5, 4), (1, 1), "f16:f16:f32", groups=2),
    "int8, exact": problem(
        CONV,
        2,
        (16, 24),
        (30,),
        (5,),
        "u8:s8:s32",
        padding=[[6, 1]],
        dilation=2,
        zero_points={"src": Quant()},
    ),
    "int8 in groups": problem(
        CONV,
        2,
        (32, 8),
        (6, 7),
        (2, 3),
        "s8:s8:f32",
        groups=3,
        strides=(2, 1),
        padding=1,
        scales={"weights": Quant(0b11)},
    ),
    "zero points by channel": problem(
        CONV,
        1,
        (5, 7),
        (4, 5, 6),
        (2, 3, 2),
        "u8:s8:u8",
        padding=1,
        bias=True,
        **quantized(1, 0b10),
    ),
    "blocked": problem(
        CONV, 2, (20, 21), (5, 5), (3, 3), tags="aBcd16b:ABcd8b8a:aBcd8b", padding=1
    ),
    "depthwise": problem(
        CONV, 2, (1, 1), (9, 14), (3, 3), "f16:f16:f16", groups=24, padding=1, bias=True
    ),
    "depthwise int8": problem(
        CONV,
        1,
        (1, 1),
        (11, 17),
        (3, 2),
        "u8:s8:s8",
        groups=8,
        strides=(2, 3),
        padding=2,
        dilation=(1, 4),
        **quantized(0b11),
    ),
    "deconvolution": problem(
        DECONV, 2, (16, 10), (10, 9), (3, 4), "f16:f16:f32", strides=2, padding=1, bias=True
    ),
    "int8 deconvolution": problem(
        DECONV,
        1,
        (3, 5),
        (17,),
        (3,),
        "s8:s8:s32",
        groups=2,
        strides=3,
        dilation=2,
        zero_points={"src": Quant()},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_every_kernel(stream, rng, name):
    check_every_kernel(stream, rng, *CASES[name])


@few_examples(25)
@given(st.data())
def test_random_problems(stream, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    rank, groups, kind = pick(1, 2, 2, 3), pick(None, None, 1, 3, 8), pick(CONV, CONV, DECONV)
    kernel, strides, dilation = (tuple(pick(1, 1, 2, 3) for _ in range(rank)) for _ in range(3))
    sizes = [(k - 1) * d + pick(1, 3, 6) for k, d in zip(kernel, dilation, strict=True)]
    padding = [
        [pick(0, 1, 4), pick(0, 2, 1 - stride if size > 8 else 0)]
        for stride, size in zip(strides, sizes, strict=True)
    ]
    letters = "abcde"[: rank + 2]
    data_tags = "any", letters, f"aB{letters[2:]}8b", letters[::-1]
    tags = f"{pick(*data_tags)}:{pick('any', 'abx')}:{pick(*data_tags)}"
    types = pick("f32:f32:f32", "bf16:bf16:f32", "u8:s8:f32", "f32:s4:f16")
    attr = quantized(0b11 if groups else 1, pick(0, 0b10)) if types[0] == "u" else {}
    kind, arguments = problem(
        kind, pick(1, 3), (pick(1, 4, 16), pick(1, 5, 16)), sizes, kernel, types, tags,
        groups=groups, strides=strides, padding=padding, dilation=dilation, bias=pick(False, True),
        **attr,
    )  # fmt: skip
    if not attr:
        operand = Desc([pick(1, dim) for dim in arguments["dst"].dims], "f32")
        arguments["attr"] = Attr(post_ops=[Binary("add", operand)])
    impl = pick(*kind(stream.engine, **arguments).impls)
    check_convolution(
        kind(stream.engine, **arguments, impl=impl), stream, np.random.default_rng(0), arguments
    )


@pytest.mark.parametrize("name", ["3x3, fused", "int8, exact", "depthwise"])
def test_the_first_use_check_passes_a_right_kernel(engine, monkeypatch, name):
    kind, arguments = CASES[name]
    unchecked = kind(engine, **arguments).impl
    monkeypatch.setenv("DNNPY_CHECK_KERNELS", "all")
    with warnings.catch_warnings(action="error", category=dnn.KernelCheckWarning):
        assert kind(engine, **arguments).impl == unchecked


@pytest.mark.parametrize("groups", [None, 8])
def test_the_batch_may_be_runtime(stream, rng, groups):
    def of(n):
        return problem(
            CONV, n, (1, 1) if groups else (8, 8), (6, 6), (3, 3), groups=groups, padding=1
        )[1]

    pd = CONV(stream.engine, **of(RUNTIME))
    pd.create = pd.create_lazily
    for n in (1, 3, 0):
        check_convolution(
            pd,
            stream,
            rng,
            of(n),
            {name: Desc(of(n)[name].dims, "f32", "acdb") for name in ("src", "dst")},
        )


def test_any_is_channels_last_and_the_problem_reads_as_benchdnns(engine):
    pd = CONV(engine, **CASES["int8 in groups"][1])
    assert pd.args["src"].tag == pd.args["dst"].tag == "acdb"
    assert "convolution g3mb2_ic96oc24_ih6oh4kh2sh2dh0ph1_iw7ow7kw3sw1dw0pw1" in pd.explain()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"padding": 0}, dnn.InvalidArguments, r"dst's spatial axes must be \(3, 3\)"),
        ({"padding": (1, 1, 1)}, dnn.InvalidArguments, "have 2 entries"),
        ({"dilation": 0}, dnn.InvalidArguments, r"dilation=\(0, 0\) must be at least 1"),
        ({"weights": Desc((21, 8, 3, 3), "f32")}, dnn.InvalidArguments, "take 8 channels to 21"),
        ({"bias": Desc((1, 21), "f32")}, dnn.InvalidArguments, r"not \(21,\)"),
        ({"attr": Attr({"weights": Quant(0b10)})}, dnn.Unimplemented, "only the mask 1"),
        ({"attr": Attr(post_ops=[Glu("relu")])}, dnn.Unimplemented, "no Glu"),
    ],
)
def test_bad_problems_are_named(engine, change, error, message):
    with pytest.raises(error, match=message):
        CONV(engine, **CASES["blocked"][1] | change)
