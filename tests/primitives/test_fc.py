import numpy as np
import pytest
from fc_harness import check_fc
from harness import execute

import dnnpy as dnn
from dnnpy import RUNTIME, Attr, MemoryDesc, Quant
from dnnpy.post_ops import Binary, Eltwise, Prelu, Sum


def layer(engine, src, outputs, tags=(None, None, None), dtypes=("f32",) * 3, **more):
    """A spatial layer; with two src axes, a plain one."""
    dims = (src, (outputs, *src[1:]), (src[0], outputs))
    descs = map(MemoryDesc, dims, dtypes, tags)
    return dnn.FullyConnectedDesc(engine, *descs, MemoryDesc((outputs,), "f32", "any"), **more)


@pytest.mark.parametrize(
    ("src", "tags"),
    [
        ((5, 19), ("any", "any", "any")),
        ((5, 19), ("ba", "ab", "ba")),
        ((3, 5, 4), ("nwc", "oiw", None)),
        ((3, 19, 2, 3), ("nChw16c", "OIhw16i16o", None)),
        ((3, 5, 2, 3), ("chwn", "any", None)),
        ((3, 64, 2, 3), ("any", "any", None)),
        ((3, 5, 2, 3), ("any", "hwio", None)),
        ((3, 5, 2, 3), ("abcD2d", "ohwi", None)),
        ((2, 3, 2, 1, 3), ("ndhwc", None, None)),
        ((3, 0, 2, 3), ("any", "any", None)),
        ((0, 5, 2, 3), (None, None, None)),
    ],
)
def test_layouts(engine, stream, rng, src, tags):
    pd = layer(engine, src, 7, tags)
    assert not any(desc.is_any for desc in pd.args.values())
    check_fc(pd, stream, rng)


@pytest.mark.parametrize("tags", [("nchw", "oihw"), ("nhwc", "hwio"), ("nhwc", "ohwi")])
def test_axes_in_a_like_order_reach_the_gemm_plain(engine, tags):
    nested = layer(engine, (3, 5, 2, 4), 7, (*tags, None)).nested
    assert nested.args["src"] == MemoryDesc((3, 40), "f32")
    assert nested.args["weights"] == MemoryDesc((40, 7), "f32", "ab" if "hwio" in tags else "ba")


@pytest.mark.parametrize(
    ("tag", "quant"),
    [
        ("nhwc", Quant(mask=1, tag="any")),
        ("nchw", Quant(mask=0b0011)),
        ("nhwc", Quant(mask=0b0011, tag="any")),
        ("nchw", Quant(mask=0b1101, groups=(2, 3))),
        ("nchw", Quant(mask=0b1110, groups=(3, 2))),
    ],
)
def test_parameters_follow_spatial_axes(engine, stream, rng, tag, quant):
    attr = Attr(scales={"weights": quant, "src": Quant(mask=2)}, zero_points={"weights": quant})
    pd = layer(engine, (3, 5, 4, 6), 7, (tag, "any", None), ("u8", "s8", "f32"), attr=attr)
    check_fc(pd, stream, rng)


def compressed(engine, rows, inputs=160, outputs=40, strides=None, **more):
    quant = {"mask": 3, "groups": (1, 32), "tag": "any"}
    attr = Attr(
        scales={"weights": Quant(dtype="f16", **quant)},
        zero_points={"weights": Quant(dtype="u4", **quant)},
        post_ops=more.pop("post_ops", ()),
    )
    return dnn.FullyConnectedDesc(
        engine,
        MemoryDesc((*rows, inputs), "f16", strides=strides),
        MemoryDesc((outputs, inputs), "u4", "any"),
        MemoryDesc((*rows, outputs), "f16", strides=strides),
        MemoryDesc((outputs,), "f16"),
        attr,
        **more,
    )


def test_batch_and_sequence_fold_into_one_gemm_with_post_ops(engine, stream, rng):
    post_ops = [Eltwise("swish", 1.0), Binary("mul", MemoryDesc((2, 3, 40), "f16", "any"))]
    pd = compressed(engine, (2, 3), post_ops=[*post_ops, Prelu(4), Sum(0.5)])
    assert pd.nested.args["src"].dims == (6, 160)
    assert pd.args["weights_scales"].dims == (40, 5)
    check_fc(pd, stream, rng)


def test_precomputed_reductions(engine, stream, rng):
    attr = Attr(
        zero_points={"weights": Quant(mask=3, groups=(1, 32), dtype="u8")},
        precomputed_reductions={"src": Quant(mask=3, groups=(1, 32))},
    )
    check_fc(layer(engine, (3, 64), 9, dtypes=("s8", "u8", "f32"), attr=attr), stream, rng)


def test_zero_points_with_per_channel_scales(engine, stream):
    attr = Attr(scales={"src": Quant(), "weights": Quant(mask=1)}, zero_points={"src": Quant()})
    descs = MemoryDesc((3, 30), "u8"), MemoryDesc((50, 30), "s8"), MemoryDesc((3, 50), "f32")
    values = {
        "src": np.full((3, 30), 130),
        "weights": np.ones((50, 30)),
        "src_scales": [[0.5]],
        "src_zero_points": [[128]],
        "weights_scales": np.arange(1, 51).reshape(50, 1),
    }
    result = execute(dnn.FullyConnectedDesc(engine, *descs, attr=attr), stream, values)["dst"]
    np.testing.assert_array_equal(result, np.tile(30.0 * np.arange(1, 51), (3, 1)))


def test_runtime_batch_with_spatial_axes(engine, stream, rng):
    pd = layer(engine, (RUNTIME, 64, 2, 3), 7, ("nhwc", "any", None))
    pd.create()
    built = engine.programs_built
    for batch in (1, 9):
        descs = {"src": MemoryDesc((batch, 64, 2, 3), "f32", "nhwc")}
        check_fc(pd, stream, rng, {**descs, "dst": MemoryDesc((batch, 7), "f32")})
    assert engine.programs_built == built


def rows_of_a_sequence(batch, start, count):
    return {
        name: MemoryDesc((batch, 8, width), "f16").submemory((batch, count, width), (0, start, 0))
        for name, width in (("src", 160), ("dst", 160))
    }


def test_incremental_forward_writes_only_its_rows_and_builds_nothing(engine, stream, rng):
    pd = compressed(engine, (RUNTIME, RUNTIME), outputs=160, strides=(8 * 160, 160, 1))
    pd.create()
    built = engine.programs_built
    for batch in (1, 3):
        for start, count in ((0, 5), (5, 1), (6, 2), (0, 8)):
            check_fc(pd, stream, rng, rows_of_a_sequence(batch, start, count))
    assert engine.programs_built == built


def test_incremental_forward_with_runtime_strides(engine, stream, rng):
    pd = compressed(engine, (RUNTIME, RUNTIME), outputs=160, strides=(RUNTIME, RUNTIME, 1))
    for batch, start, count in ((1, 0, 5), (3, 0, 5), (3, 5, 1)):
        check_fc(pd, stream, rng, rows_of_a_sequence(batch, start, count))


@pytest.mark.parametrize(
    ("src", "weights", "dst", "bias", "message"),
    [
        ((4, 8), (8, 5), (4, 5), None, r"weights are \[OC, IC, spatial...\].* end in 8"),
        ((4, 8), (5, 8), (4, 6), None, r"dst must be \(4, 5\)"),
        ((2, 4, 8), (5, 8), (8, 5), None, r"dst must be \(2, 4, 5\)"),
        ((4, 8, 2, 2), (5, 8, 4), (4, 5), None, "or have the rank of src"),
        ((8,), (5, 8), (5,), None, "rank of at least 2"),
        ((4, 8), (5, 8), (4, 5), (1, 5), r"bias has dims \(1, 5\), but must be \[OC\]"),
    ],
)
def test_wrong_dims_are_named(engine, src, weights, dst, bias, message):
    descs = (dims and MemoryDesc(dims, "f32") for dims in (src, weights, dst, bias))
    with pytest.raises(dnn.InvalidArguments, match=message):
        dnn.FullyConnectedDesc(engine, *descs)


def test_two_axes_that_end_inside_blocks_are_refused(engine):
    with pytest.raises(dnn.Unimplemented, match="axis 1 of src and axis 2 of src end inside"):
        layer(engine, (2, 3, 3), 4, ("aBC2b2c", None, None))
