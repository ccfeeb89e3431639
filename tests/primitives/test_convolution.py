"""Convolution and deconvolution on every kernel that takes them, against torch in float64."""

import re
import warnings

import numpy as np
import ptxas
import pytest
from harness import assert_within, dequantized, execute, few_examples, random_arguments
from hypothesis import given
from hypothesis import strategies as st

import dnnpy as dnn
from dnnpy import RUNTIME, Attr, Quant
from dnnpy import MemoryDesc as Desc
from dnnpy.post_ops import Binary, Eltwise, Glu, Prelu, Sum
from dnnpy.primitives.base.descriptor import lowerings_of, with_facts

torch = pytest.importorskip("torch")
CONV, DECONV = dnn.ConvolutionDesc, dnn.DeconvolutionDesc


def problem(
    kind, n, channels, sizes, kernel, types="f32:f32:f32", tags="any:any:any", *, groups=None,
    strides=1, padding=0, dilation=1, bias=False, **attr,
):  # fmt: skip
    """`channels` are those of a group, in and out. `sizes` are those of the larger side."""
    rank, count = len(sizes), groups or 1
    pairs = np.broadcast_to(
        np.reshape(padding, (-1, 2) if np.ndim(padding) == 2 else (-1, 1)), (rank, 2)
    )
    room = np.array(sizes) + pairs.sum(axis=1) - (np.array(kernel) - 1) * dilation - 1
    sides = [tuple(sizes), tuple((room // strides + 1).tolist())][:: 1 if kind is CONV else -1]
    filters = (*[groups] * bool(groups), channels[1], channels[0], *kernel)
    dims = (n, count * channels[0], *sides[0]), filters, (n, count * channels[1], *sides[1])
    descs = map(Desc, dims, types.split(":"), tags.split(":"))
    options = {"strides": strides, "padding": pairs.tolist(), "dilation": dilation}
    tensors = dict(zip(("src", "weights", "dst"), descs, strict=True))
    return kind, tensors | options | {
        "bias": Desc(dims[2][1:2], "f32") if bias else None,
        "attr": Attr(**attr),
    }


def by_torch(kind, src, weights, shape, arguments):
    src, weights, rank = torch.tensor(src), torch.tensor(weights), src.ndim - 2
    weights = weights.reshape(-1, *weights.shape[-rank - 2 :])
    options = {
        "stride": arguments["strides"],
        "dilation": arguments["dilation"],
        "groups": len(weights),
    }
    pads = [side for pair in reversed(arguments["padding"]) for side in pair]
    if kind is CONV:
        convolve = getattr(torch.nn.functional, f"conv{rank}d")
        return convolve(
            torch.nn.functional.pad(src, pads), weights.flatten(0, 1), **options
        ).numpy()
    convolve = getattr(torch.nn.functional, f"conv_transpose{rank}d")
    whole = convolve(src, weights.transpose(1, 2).flatten(0, 1), **options)
    whole = torch.nn.functional.pad(whole, (0, 16) * rank).numpy()
    return whole[
        (
            ...,
            *(
                slice(p[0], p[0] + size)
                for p, size in zip(arguments["padding"], shape[2:], strict=True)
            ),
        )
    ]


def check(pd, stream, rng, arguments, descs=None):
    values = random_arguments(rng, {**pd.args, **(descs or {})})
    result = execute(pd, stream, values, descs)["dst"]
    src, weights = (dequantized(values, pd.attr, name) for name in ("src", "weights"))
    exact, size = (
        by_torch(type(pd), f(src), f(weights), result.shape, arguments) for f in (np.array, np.abs)
    )
    bias = np.reshape(values.get("bias", 0), (-1, *[1] * (src.ndim - 2)))
    error = (size * (4 + (weights.size / result.shape[1]) ** 0.5) + abs(bias)) * 2**-23
    if pd.args["dst"].dtype == "s32" and not (pd.attr.scales or "bias" in values):
        np.testing.assert_array_equal(result, exact)
    assert_within(result, exact + bias, error, values, pd.attr, pd.args["dst"].dtype)


def check_every_kernel(stream, rng, kind, arguments):
    for impl in kind(stream.engine, **arguments).impls:
        try:
            check(kind(stream.engine, **arguments, impl=impl), stream, rng, arguments)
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
    check(kind(stream.engine, **arguments, impl=impl), stream, np.random.default_rng(0), arguments)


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
        check(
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


@pytest.mark.skipif(not ptxas.IS_AVAILABLE, reason="needs clang-15, libclc-15 and ptxas")
@pytest.mark.parametrize(
    ("impl", "layer"),
    [
        (
            "nvidia:gemm:mma",
            problem(CONV, 64, (128, 128), (28, 28), (3, 3), "bf16:bf16:bf16", padding=1),
        ),
        ("nvidia:gemm:wgmma", problem(CONV, 64, (256, 64), (56, 56), (1, 1), "f16:f16:f16")),
        ("generic:convolution:depthwise", CASES["depthwise"]),
    ],
)
def test_nvidia_runs_it_in_one_launch_without_spills(engine, impl, layer, tmp_path):
    lowering = lowerings_of(with_facts(CONV(engine, **layer[1]), ptxas.nvidia_facts(90)))[0]
    assert lowering.impl == impl
    (text,) = ptxas.programs(lowering)
    report = ptxas.assemble(text, 90, tmp_path, for_cuda=True)
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report
