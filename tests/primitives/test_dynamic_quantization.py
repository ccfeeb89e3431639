"""Scales and zero points that the primitive finds, with mode "dynamic"."""

import itertools

import attrs
import numpy as np
import pytest
from harness import execute

import dnnpy as dnn
from dnnpy import RUNTIME, Attr, Quant
from dnnpy import MemoryDesc as Desc
from dnnpy._core import errors
from dnnpy._runtime.engine import backend_of
from dnnpy.post_ops import Eltwise
from dnnpy.primitives.base.descriptor import lowerings_of
from dnnpy.primitives.base.plan import plan

LARGEST = {"s8": 127, "u8": 255, "s4": 7, "u4": 15, "f8_e4m3": 448}


def dynamic(rank, groups, dtype, **more):
    """Per token if there are no groups. An unsigned dst has a zero point."""
    found = {"dst": Quant(axes=range(rank - (not groups)), groups=groups, mode="dynamic")}
    return Attr(found, found if dtype[0] == "u" else None, **more)


def activations(rng, dims, dtype):
    """Rows of many magnitudes: some all of one sign, and one of zeros."""
    x = rng.standard_normal(dims) + rng.choice([0, 0.5, 9, -9], (*dims[:-1], 1))
    x *= 10.0 ** rng.integers(-3, 3, (*dims[:-1], 1))
    x.reshape(-1, dims[-1])[1:2] = 0
    return x.astype(dnn.DType(dtype).numpy)


def check(results, x, groups, dtype):
    x = x.astype(np.float64).reshape(-1, *(1, *x.shape)[-2:])
    rows, columns = groups or (1, x.shape[-1])
    counts = len(x), -(-x.shape[1] // rows), -(-x.shape[2] // columns)
    stored, scales = results["dst"].reshape(x.shape), results["dst_scales"].reshape(counts)
    for b, i, j in itertools.product(*map(range, counts)):
        place = b, slice(i * rows, (i + 1) * rows), slice(j * columns, (j + 1) * columns)
        low, high, zero = min(x[place].min(), 0), max(x[place].max(), 0), 0
        scale = (high - low if dtype[0] == "u" else max(high, -low)) / LARGEST[dtype] or 1
        assert scales[b, i, j] == pytest.approx(scale, rel=1e-6)
        if dtype[0] == "u":
            zero = float(results["dst_zero_points"].reshape(counts)[b, i, j])
            assert abs(zero + low / scale) <= 0.5001
        exact = np.minimum(x[place] / scale + zero, LARGEST[dtype])
        step = 1.0
        if dtype[0] == "f":
            step = np.maximum(np.abs(exact), 2.0**-6) * 2.0**-3
        assert (np.abs(stored[place].astype(np.float64) - exact) <= 0.5002 * step).all()


def launches(pd):
    lowering = lowerings_of(pd)[0]
    return len(plan(lowering.selection.ranked[0], lowering.folded, lowering.policy.facts))


@pytest.fixture(scope="module", params=["as it is", "as a gpu"])
def either_stream(request, stream):
    if request.param == "as it is":
        return stream
    backend = backend_of(engine := dnn.Engine())
    backend.facts = attrs.evolve(backend.facts, kind="gpu")
    return dnn.Stream(engine)


@pytest.mark.parametrize(
    ("dims", "groups", "types", "tags"),
    [
        ((5, 4608), None, "bf16:s8", "ab:ab"),
        ((2, 7, 333), None, "f16:u8", "abc:abc"),
        ((9, 300), (1, 128), "f32:u8", "ab:ab"),
        ((3, 256), (1, 128), "f16:f8_e4m3", "ab:ab"),
        ((6, 50), (1, 12), "f32:s8", "ba:ab"),
        ((1, 77), None, "f32:u8", "ab:ba"),
        ((40,), None, "f32:s8", "a:a"),
    ],
)
def test_a_reorder_quantizes_in_one_launch(either_stream, rng, dims, groups, types, tags):
    src, dst = map(Desc, (dims, dims), types.split(":"), tags.split(":"))
    attr = dynamic(len(dims), groups, dst.dtype)
    pd, x = dnn.ReorderDesc(either_stream.engine, src, dst, attr), activations(rng, dims, src.dtype)
    assert pd.create().impl == "generic:reorder:quantize"
    assert launches(pd) == 1 and pd.args["dst_scales"].dtype == "f32"
    for misalign in (0, 1) if groups else (0,):
        check(execute(pd, either_stream, {"src": x}, misalign=misalign), x, groups, dst.dtype)


@pytest.mark.parametrize(
    ("groups", "dtype", "impl"),
    [(None, "u8", "ref"), ((4, 16), "u8", None), ((1, 32), "u4", None), (None, "s4", None)],
)
def test_the_other_reorders(stream, rng, groups, dtype, impl):
    src, dst = Desc((7, 70), "f32"), Desc((7, 70), dtype)
    pd = dnn.ReorderDesc(stream.engine, src, dst, dynamic(2, groups, dtype), impl=impl)
    x = activations(rng, src.dims, "f32")
    check(execute(pd, stream, {"src": x}), x, groups, dtype)


@pytest.mark.parametrize("dims", [(RUNTIME, 200), (RUNTIME, RUNTIME)])
def test_one_primitive_serves_any_count_of_tokens(either_stream, rng, dims):
    def describe(dims):
        tensors = Desc(dims, "f16"), Desc(dims, "u8")
        return dnn.ReorderDesc(either_stream.engine, *tensors, dynamic(2, None, "u8"))

    for tokens in (1, 37):
        x, descs = activations(rng, (tokens, 200), "f16"), describe((tokens, 200)).args
        check(execute(describe(dims), either_stream, {"src": x}, descs), x, None, "u8")


def test_a_matmul_quantizes_after_its_post_ops(stream, rng):
    attr = dynamic(2, None, "u8", post_ops=[Eltwise("linear", 2, -3)])
    tensors = Desc((5, 16), "f32"), Desc((16, 40), "f32"), Desc((5, 40), "u8")
    pd = dnn.MatmulDesc(stream.engine, *tensors, attr=attr)
    src, weights = (rng.integers(-9, 10, desc.dims) for desc in tensors[:2])
    assert launches(pd) == 2 and pd.create().impl == pd.impl
    results = execute(pd, stream, {"src": src, "weights": weights})
    check(results, 2 * src @ weights - 3, None, "u8")


def test_the_ends_of_f32(stream):
    x = np.array([[3e38, -3e38, 0], [1e-37, 0, 0]], np.float32)
    tensors = Desc(x.shape, "f32"), Desc(x.shape, "u8")
    pd = dnn.ReorderDesc(stream.engine, *tensors, dynamic(2, None, "u8"))
    results = execute(pd, stream, {"src": x})
    scales = results["dst_scales"].astype(np.float64)
    restored = (results["dst"].astype(np.float64) - results["dst_zero_points"]) * scales
    assert np.isfinite(scales).all() and (np.abs(restored - x) <= scales).all()


TOKEN, GROUPED = Quant(0b01, mode="dynamic"), Quant(0b11, (1, 4), mode="dynamic")


@pytest.mark.parametrize(
    ("scales", "zero_points", "dtype", "message"),
    [
        (TOKEN, GROUPED, "u8", "one mask and groups"),
        (TOKEN, Quant(0b01), "u8", "Both need mode='dynamic'"),
        (None, TOKEN, "u8", "Both need mode='dynamic'"),
        (TOKEN, TOKEN, "s8", "which is s8, u8 or u4"),
        (TOKEN, None, "f16", "8 bits or fewer"),
        (Quant(0b10, mode="dynamic"), None, "s8", "needs mask=3 or, for one scale a row, 1, not 2"),
        (Quant(0b11, None, "f32", mode="dynamic_fp"), None, "s8", "'dynamic' makes f32 scales"),
        (TOKEN, Quant(0b01, None, "s32", mode="dynamic"), "u8", "makes u8 zero_points, not s32"),
    ],
)
def test_bad_requests_are_named(engine, scales, zero_points, dtype, message):
    with pytest.raises(dnn.InvalidArguments, match=message):
        attr = Attr(scales and {"dst": scales}, zero_points and {"dst": zero_points})
        dnn.ReorderDesc(engine, Desc((4, 8), "f32"), Desc((4, 8), dtype), attr)


@pytest.mark.filterwarnings("error::UserWarning")
def test_nvfp4s_scales_warn_of_an_8_bit_integer_dst(engine, monkeypatch):
    monkeypatch.setattr(errors, "_warned", {})
    src, attr = Desc((3, 48), "f32"), Attr({"dst": Quant(0b11, mode="dynamic_fp")})
    dnn.ReorderDesc(engine, src, Desc(src.dims, "f4_e2m1"), attr)
    with pytest.warns(UserWarning, match="only a few of s8's levels. mode='dynamic'"):
        dnn.ReorderDesc(engine, src, Desc(src.dims, "s8"), attr)
