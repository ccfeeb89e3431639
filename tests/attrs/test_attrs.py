"""What validation accepts and refuses. Nothing here compiles a kernel."""

import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matmul_harness import matmul

import dnnpy as dnn
from dnnpy import RUNTIME, Attr, Dropout, Quant
from dnnpy import MemoryDesc as Desc
from dnnpy.post_ops import Binary, Eltwise, Prelu, Select, Sum

EXTENTS = st.sampled_from([1, 2, 5, 32, 48])
GROUP_SIZES = st.sampled_from([-1, 0, 1, 1, 1, 1, 2, 2, 3, 16, 16, 32, 64])
GROUPS = st.none() | st.tuples(GROUP_SIZES, GROUP_SIZES) | st.lists(st.integers(1, 2), max_size=3)


def parameter_dims(dims, mask, groups):
    """By counting the distinct groups along each axis. None if the pair is illegal."""
    if mask not in range(2 ** len(dims)) or len(groups or ()) not in (0, 2):
        return None
    sizes = [1] * (len(dims) - 2) + list(groups or (1, 1))
    varies = [bit == "1" for bit in reversed(f"{mask:0{len(dims)}b}")]
    axes = list(zip(dims, sizes, varies, strict=True))
    if any(size < 1 or (size > 1 and not bit) for _, size, bit in axes):
        return None
    return tuple(len({i // size * bit for i in range(dim)}) for dim, size, bit in axes)


@pytest.mark.parametrize("kind", ["scales", "zero_points"])
@pytest.mark.parametrize("argument", ["src", "weights", "dst"])
@given(st.lists(EXTENTS, min_size=3, max_size=5), GROUPS, st.data())
def test_exactly_the_legal_masks_and_groups_pass(engine, kind, argument, extents, groups, data):
    *batch, m, k, n = extents
    dims = {"src": (*batch, m, k), "weights": (*batch, k, n), "dst": (*batch, m, n)}
    mask = data.draw(st.integers(-1, 2 ** len(dims[argument]) + 1))

    def describe():
        attr = Attr(**{kind: {argument: Quant(mask, groups)}})
        return dnn.MatmulDesc(engine, *(Desc(d, "s8") for d in dims.values()), attr=attr)

    if expected := parameter_dims(dims[argument], mask, groups):
        dtype = {"scales": "f32", "zero_points": "s32"}[kind]
        assert describe().args[f"{argument}_{kind}"] == Desc(expected, dtype)
    else:
        with pytest.raises(dnn.InvalidArguments, match=r"mask=|groups="):
            describe()


@pytest.mark.parametrize(
    ("mask", "groups", "dims"),
    [(4, None, (1, 1, 512)), (5, None, (8, 1, 512)), (6, (64, 1), (1, 16, 512)),
     (7, (64, 1), (8, 16, 512)), (2, (100, 1), (1, 11, 1))],
)  # fmt: skip
def test_a_parameter_is_row_major_whatever_its_arguments_layout(engine, mask, groups, dims):
    scales = {"weights": Quant(mask, groups)}
    problem = matmul("8x2x1024:8x1024x512", "f16:s8:f16", ":acb:", scales=scales)
    assert dnn.MatmulDesc(engine, **problem).args["weights_scales"] == Desc(dims, "f32", "abc")


@pytest.mark.parametrize(
    ("kind", "legal"),
    [
        ("scales", "f64 f32 f16 bf16 f8_e5m2 f8_e4m3 e8m0"),
        ("zero_points", "f64 f32 f16 bf16 f8_e5m2 f8_e4m3 f4_e2m1 s32 s8 u8 s4 u4"),
        ("precomputed_reductions", "s32"),
    ],
)
def test_parameter_types(kind, legal):
    for dtype in dnn.DType:
        quants = {kind: {"src": Quant(dtype=dtype)}}
        if dtype in legal.split():
            assert getattr(Attr(**quants), kind)["src"].dtype == dtype
        else:
            with pytest.raises(dnn.InvalidArguments, match=f"dtype={dtype} is not allowed"):
                Attr(**quants)


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3), max_size=3))
def test_batch_axes_broadcast_as_numpys_do(engine, axes):
    src, weights, dst = (tuple(axis[i] for axis in axes) for i in range(3))
    try:
        is_legal = np.broadcast_shapes(src, weights) == dst
    except ValueError:
        is_legal = False
    descs = Desc((*src, 2, 3), "f32"), Desc((*weights, 3, 4), "f32"), Desc((*dst, 2, 4), "f32")
    if is_legal:
        assert dnn.MatmulDesc(engine, *descs).args["dst"] == descs[2]
    else:
        with pytest.raises(dnn.InvalidArguments, match="batch axis"):
            dnn.MatmulDesc(engine, *descs)


def test_side_tensors_take_the_layouts_that_onednn_gives_them(engine):
    full, vector = Desc((2, 3, 5), "u8", "any"), Desc((1, 1, 5), "f32", "any")
    post_ops = [
        Binary("add", Desc((1, 3, 5), "f16", "any")),
        Select(vector, full),
        Eltwise("relu"),
        Prelu(6),
    ]
    problem = matmul("2x3x8:1x8x5", tags="::cba", post_ops=post_ops, dropout=Dropout(full))
    args = dnn.MatmulDesc(engine, **problem).args
    assert args["post_op_0"] == Desc((1, 3, 5), "f16", "cba")
    assert args["post_op_1"] == Desc((1, 1, 5), "f32")
    assert args["post_op_1_cond"] == args["dropout_mask"] == Desc((2, 3, 5), "u8", "cba")
    assert args["post_op_3"] == Desc((1, 3, 5), "f32", "acb")


def test_a_bias_of_rank_0_is_absent(engine):
    assert "bias" not in dnn.MatmulDesc(engine, **matmul("3x8:8x5", bias=Desc((), "f32"))).args


def test_attributes_are_frozen_values():
    scales = {"src": Quant(), "weights": Quant(6, [32, 1], np.float16)}
    attr = Attr(scales, post_ops=[Eltwise("eltwise_relu")], rounding="stochastic")
    same = Attr(
        {"weights": Quant(axes=(1, 2), groups=(32, 1), dtype="f16"), "src": Quant(dtype="f32")},
        post_ops=(Eltwise("ReLU", 0),),
        rounding={"dst": "stochastic"},
    )
    scales.clear()
    assert {attr, same} == {pickle.loads(pickle.dumps(attr))} != {Attr()}
    with pytest.raises(AttributeError):
        attr.fpmath = "any"
    with pytest.raises(TypeError):
        attr.scales["dst"] = Quant()


def test_the_environment_gives_the_default_fpmath(monkeypatch):
    monkeypatch.setenv("DNNPY_DEFAULT_FPMATH_MODE", " BF16 ")
    assert (Attr().fpmath, Attr(fpmath="strict").fpmath) == ("bf16", "strict")
    monkeypatch.setenv("DNNPY_DEFAULT_FPMATH_MODE", "fast")
    with pytest.raises(dnn.InvalidArguments, match="DNNPY_DEFAULT_FPMATH_MODE='fast' is not one"):
        Attr()


MX = Quant(3, mode="dynamic_mx")
BAD_VALUES = {
    r"mask=1.5 must be an integer": lambda: Quant(1.5),
    r"mask=2 and axes=\(1,\): give only one": lambda: Quant(2, axes=[1]),
    r"axes=\(-1,\) must each be from 0": lambda: Prelu(axes=[-1]),
    r"groups=32 must be a sequence": lambda: Quant(3, 32),
    r"mode='mx' is not one of": lambda: Quant(3, mode="mx"),
    r"scales\['src'\]=0.5 must be a dnnpy.Quant": lambda: Attr({"src": 0.5}),
    r"scales=Quant.* must map argument names": lambda: Attr(Quant()),
    r"scales\['src'\]: mode='dynamic_mx' is only for dst": lambda: Attr({"src": MX}),
    r"makes e8m0 scales, not f32": lambda: Attr({"dst": Quant(3, None, "f32", mode="dynamic_mx")}),
    r"33 entries; the limit is 32": lambda: Attr(post_ops=[Sum()] * 33),
    r"post_ops\[1\]='relu' is not from": lambda: Attr(post_ops=[Sum(), "relu"]),
    r"post_ops=Sum.* must be a list": lambda: Attr(post_ops=Sum()),
    r"fpmath='f32' is not one of strict": lambda: Attr(fpmath="f32"),
    r"accumulation='bf16' is not one of": lambda: Attr(accumulation="bf16"),
    r"rounding='up' is not one of": lambda: Attr(rounding="up"),
    r"rounded argument='src' is not one of": lambda: Attr(rounding={"src": "stochastic"}),
    r"scratchpad='mine' is not one of": lambda: Attr(scratchpad="mine"),
    r"deterministic='false' must be True or False": lambda: Attr(deterministic="false"),
    r"dropout=0.1 must be a dnnpy.Dropout": lambda: Attr(dropout=0.1),
    r"use_offset=7 must be True or False": lambda: Dropout(use_offset=7),
    r"mask must be u8 or s8, not f32": lambda: Dropout(Desc((2, 2), "f32")),
    r"alg='silu' is not one of .*swish": lambda: Eltwise("silu"),
    r"alpha=nan must be a real number": lambda: Eltwise("relu", math.nan),
    r"clip needs alpha <= beta": lambda: Eltwise("clip", 1, 0),
    r"soft_relu divides by alpha": lambda: Eltwise("soft_relu"),
    r"needs alpha >= 0, but alpha=-1": lambda: Eltwise("relu_use_dst_for_bwd", -1),
    r"alg='xor' is not one of": lambda: Binary("xor", Desc((1, 1), "f32")),
    r"desc must be a MemoryDesc, not tuple": lambda: Binary("add", (1, 1)),
}


@pytest.mark.parametrize("message", BAD_VALUES)
def test_a_bad_value_is_named(message):
    with pytest.raises(dnn.InvalidArguments, match=message):
        BAD_VALUES[message]()


def changed(types="f32:f32:f32", descs=None, **attr):
    return matmul("3x64:64x5", types, **attr) | (descs or {})


def with_reductions(quant, types="s8:u8:f32", **more):
    zero_points = {"weights": Quant(3, (32, 1))}
    return changed(types, **{"zero_points": zero_points, **more}, precomputed_reductions=quant)


BAD_PROBLEMS = {
    r"the same rank": changed(descs={"weights": Desc((1, 64, 5), "f32")}),
    r"K is 64 in src but 1 in weights": changed(descs={"weights": Desc((1, 5), "f32")}),
    r"M is 3 in src but RUNTIME in dst": changed(descs={"dst": Desc((RUNTIME, 5), "f32")}),
    r"N is 5 in weights but 4 in dst": changed(descs={"dst": Desc((3, 4), "f32")}),
    r"dst has strides \(0, 1\)": changed(descs={"dst": Desc((3, 5), "f32", strides=(0, 1))}),
    r"src is s64": changed("s64:s8:s32"),
    r"bias has dims \(5,\), but needs the rank": changed(bias=Desc((5,), "f32")),
    r"bias has dims \(2, 5\): axis 0 must be 1": changed(bias=Desc((2, 5), "f32")),
    r"scales\['wei'\]: .* for src, weights, dst": changed(scales={"wei": Quant()}),
    r"src_scales: tag='abc' has 3 axes": changed(scales={"src": Quant(3, tag="abc")}),
    r"post_op_0 has dims \(3, 2\)": changed(post_ops=[Binary("add", Desc((3, 2), "f32"))]),
    r"post_op_1: mask=4": changed(post_ops=[Sum(), Prelu(4)]),
    r"as s8, which is not the size of f32": changed(post_ops=[Sum(dtype="s8")]),
    r"dropout_mask has dims \(1, 5\)": changed(dropout=Dropout(Desc((1, 5), "u8"))),
    r"rounding\['diff_src'\]": changed(rounding={"diff_src": "stochastic"}),
    r"needs mask=3, not 2": changed(scales={"dst": Quant(2, mode="dynamic_fp")}),
    r"allows no dst zero point": changed(scales={"dst": MX}, zero_points={"dst": Quant()}),
    r"need integer src": with_reductions(Quant(3, (1, 32)), "f16:u8:f32"),
    r"weights zero points": with_reductions(Quant(3, (1, 32)), zero_points={}),
    r"its mask must be full": with_reductions(Quant(2, (1, 32))),
    r"groups of 64 along K, which must divide": with_reductions(Quant(3, (1, 64))),
    r"only 16 in common": with_reductions(Quant(3, (1, 32)), scales={"src": Quant(3, (1, 16))}),
    r"precomputed_reductions\['weights'\]": with_reductions({"weights": Quant(3)}),
}


@pytest.mark.parametrize("message", BAD_PROBLEMS)
def test_a_bad_problem_is_named(engine, message):
    with pytest.raises(dnn.InvalidArguments, match=message):
        dnn.MatmulDesc(engine, **BAD_PROBLEMS[message])


def test_a_bad_reorder_is_named(engine):
    plain = Desc((2, 3), "f32")
    for message, dst, attr in (
        (r"dst has layout 'any'", Desc((2, 3), "f32", "any"), None),
        (r"dims \(2, 3\) and dst \(3, 2\)", Desc((3, 2), "f32"), None),
        (r"takes scales for src, dst", plain, Attr({"weights": Quant()})),
        (r"reductions for no argument", plain, Attr(precomputed_reductions=Quant(3))),
    ):
        with pytest.raises(dnn.InvalidArguments, match=message):
            dnn.ReorderDesc(engine, plain, dst, attr)
