"""Pooling and resampling, against torch in float64."""

import harness
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch_layers import ULP, check, each_kernel, functional, tensors, torch

import dnnpy as dnn
from dnnpy import RUNTIME
from dnnpy import MemoryDesc as Desc

ALGS = ["max", "avg_include_padding", "avg_exclude_padding"]


def pooled(alg, x, dtype, kernel, strides, padding, dilation):
    """torch's own averages have no dilation, so they are convolutions with ones."""
    x, rank = torch.from_numpy(x), x.ndim - 2
    sides = [side for pair in reversed(padding) for side in pair]
    if alg == "max":
        lowest = {"u8": 0, "f16": -65504}.get(dtype, float(np.finfo("f4").min))
        padded = functional.pad(x, sides, value=lowest).clamp(min=lowest)
        return getattr(functional, f"max_pool{rank}d")(padded, kernel, strides, 0, dilation).numpy()

    def sums(x):
        ones = torch.ones(x.shape[1], 1, *kernel, dtype=x.dtype)
        convolve = getattr(functional, f"conv{rank}d")
        return convolve(functional.pad(x, sides), ones, None, strides, 0, dilation, x.shape[1])

    return (sums(x) / (np.prod(kernel) if "include" in alg else sums(torch.ones_like(x)))).numpy()


def check_pooling(stream, rng, alg, src, dst, attr=None, **window):
    for pd in each_kernel(dnn.PoolingDesc, stream.engine, alg, src, dst, attr, **window):
        values = harness.random_arguments(rng, pd.args)
        exact = pooled(alg, values["src"], dst.dtype, **window)
        error = 0 if alg == "max" else 8 * ULP * pooled(alg, abs(values["src"]), "", **window)
        check(pd, stream, values, exact, error)


@st.composite
def poolings(draw):
    alg, rank, axes = draw(st.sampled_from(ALGS)), draw(st.integers(1, 3)), []
    for axis in range(rank):
        kernel, stride, dilation = (draw(st.integers(1, most)) for most in (3, 3, 2))
        extent = (kernel - 1) * dilation + 1
        size = extent + stride + draw(st.integers(0, 60 if axis == rank - 1 else 4))
        most = extent - 1 if "exclude" in alg else extent + 1
        sides = draw(st.integers(0, most)), draw(st.integers(-stride, most))
        made = (size + sum(sides) - extent) // stride + 1
        axes.append((size, made, kernel, stride, sides, dilation))
    inputs, outputs, *window = zip(*axes, strict=True)
    channels = draw(st.sampled_from([3, 16, 21]))
    descs = draw(tensors((2, channels, *inputs), (2, channels, *outputs)))
    return alg, descs, dict(zip(("kernel", "strides", "padding", "dilation"), window, strict=True))


@harness.few_examples(15)
@given(poolings())
def test_any_pooling(stream, case):
    check_pooling(stream, np.random.default_rng(0), case[0], *case[1], **case[2])


@pytest.mark.parametrize(
    ("alg", "tag", "size", "kernel", "stride", "sides"),
    [
        ("max", "abcd", 45, 3, 2, (1, 1)),  # several chunks of a row, and a partial one
        ("avg_exclude_padding", "abcd", 24, 4, 1, (3, 2)),
        ("avg_exclude_padding", "acdb", 9, 3, 2, (1, 1)),
        ("avg_include_padding", "abcd", 70, 7, 7, (0, 0)),  # too wide for registers
        ("max", "aBcd16b", 4, 2, 1, (3, 2)),  # windows wholly in the padding
        ("avg_include_padding", "acdb", 7, 7, 1, (0, 0)),  # a reduction
    ],
)
def test_pooling_paths(stream, rng, alg, tag, size, kernel, stride, sides):
    made = (size + sum(sides) - kernel) // stride + 1
    src, dst = Desc((2, 19, size, size), "f16", tag), Desc((2, 19, made, made), "f16", "any")
    window = {"kernel": [kernel] * 2, "strides": [stride] * 2, "padding": [sides] * 2}
    check_pooling(stream, rng, alg, src, dst, **window, dilation=[1, 1])


def resampled(alg, x, size):
    x = torch.from_numpy(x)
    if alg == "linear":
        return functional.interpolate(x, size, mode=("", "bi", "tri")[len(size) - 1] + alg).numpy()
    for axis, made in enumerate(size, 2):  # torch's own rounds a tie either way, in f32
        x = x.index_select(axis, (2 * torch.arange(made) + 1) * x.shape[axis] // (2 * made))
    return x.numpy()


def check_resampling(pd, stream, rng, alg, descs=None):
    values = harness.random_arguments(rng, {**pd.args, **(descs or {})})
    size = values["dst"].shape[2:]
    error = 0 if alg == "nearest" else 8 * ULP * abs(values["src"]).max()
    check(pd, stream, values, resampled(alg, values["src"], size), error, descs)


@harness.few_examples(10)
@given(st.sampled_from(["nearest", "linear"]), st.integers(1, 3), st.data())
def test_any_resampling(stream, alg, rank, data):
    space = st.tuples(*[st.integers(1, 6)] * (rank - 1), st.integers(1, 40))
    src, dst, attr = data.draw(tensors((2, 19, *data.draw(space)), (2, 19, *data.draw(space))))
    for pd in each_kernel(dnn.ResamplingDesc, stream.engine, alg, src, dst, attr):
        check_resampling(pd, stream, np.random.default_rng(0), alg)


@pytest.mark.parametrize(
    ("alg", "before", "after"), [("linear", 10, 20), ("linear", 57, 19), ("nearest", 9, 24)]
)
def test_rows_whose_chunks_all_have_the_same_taps(engine, stream, rng, alg, before, after):
    src, dst = Desc((2, 3, 4, before), "f32"), Desc((2, 3, 7, after), "f32")
    check_resampling(dnn.ResamplingDesc(engine, alg, src, dst), stream, rng, alg)


def test_nearest_is_torchs_nearest_exact(rng):
    x = rng.normal(size=(1, 1, 7, 9))
    expected = functional.interpolate(torch.from_numpy(x), (15, 5), mode="nearest-exact")
    np.testing.assert_array_equal(resampled("nearest", x, (15, 5)), expected)


@pytest.mark.parametrize("tag", ["abcd", "acdb"])
def test_one_program_serves_every_batch_and_size(engine, stream, rng, tag):
    free = Desc((RUNTIME, 8, RUNTIME, RUNTIME), "f32", tag)
    window = {"kernel": (3, 3), "strides": (2, 2), "padding": [(1, 1)] * 2, "dilation": (1, 1)}
    pool = dnn.PoolingDesc(engine, "max", free, free, **window)
    resize = dnn.ResamplingDesc(engine, "linear", free, free)
    pool.create(), resize.create()
    built = engine.programs_built
    for batch, height, width in [(1, 5, 16), (3, 8, 40)]:
        src = Desc((batch, 8, height, width), "f32", tag)
        descs = {"src": src, "dst": Desc((batch, 8, (height + 1) // 2, width // 2), "f32", tag)}
        values = harness.random_arguments(rng, descs)
        check(pool, stream, values, pooled("max", values["src"], "f32", **window), 0, descs)
        check_resampling(resize, stream, rng, "linear", descs)
    assert engine.programs_built == built
    with pytest.raises(dnn.InvalidArguments, match=r"this window makes \(4, 20\)"):
        harness.execute(pool, stream, values, {"src": src, "dst": src})


def test_any_follows_the_other_tensor_or_is_channels_last(engine):
    for given_tags, expected in [
        (("any", "any"), "acdb"),
        (("aBcd8b", "any"), "aBcd8b"),
        (("any", "abcd"), "abcd"),
    ]:
        descs = map(Desc, ((2, 20, 6, 6), (2, 20, 3, 3)), ("f32", "f32"), given_tags)
        pd = dnn.PoolingDesc(engine, "max", *descs, kernel=2, strides=2)
        assert [desc.tag for desc in pd.args.values()] == [expected] * 2
    assert pd.explain().startswith("pooling mb2ic20_ih6oh3kh2sh2dh0ph0_iw6ow3kw2sw2dw0pw0 on")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"alg": "avg"}, "alg='avg' is not one of"),
        ({"kernel": 2}, r"this window makes \(7,\) of \(8,\)"),
        ({"dst": Desc((1, 3, 6), "f32")}, "N and C must be equal"),
        ({"src": Desc((1, 4), "f32")}, "1 to 3 more"),
        ({"padding": [(3, 0)], "dst": Desc((1, 4, 9), "f32")}, "wholly in the padding"),
        ({"attr": dnn.Attr(scales={"src": dnn.Quant()})}, "takes scales for no argument"),
        ({"attr": dnn.Attr(dropout=True)}, "no dropout"),
    ],
)
def test_bad_descriptors(engine, change, message):
    good = {"alg": ALGS[2], "src": Desc((1, 4, 8), "f32"), "dst": Desc((1, 4, 6), "f32")}
    with pytest.raises(dnn.Error, match=message):
        dnn.PoolingDesc(engine, **good | {"kernel": 3} | change)
