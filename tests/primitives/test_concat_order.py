import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from concat_harness import sources
from convolution_harness import CONV, DECONV, by_torch, problem
from harness import assert_within, dequantized, gemm_error, random_arguments

import dnnpy as dnn
from dnnpy import Attr, MemoryDesc, Quant
from dnnpy.consumers import Activation, Convolution, FullyConnected, Other, Output, Pooling
from dnnpy.post_ops import Binary, Eltwise, Prelu, Select, Sum

ORDERS = {
    (2, 32): (1, 0),
    (31, 64): (1, 0),
    (15, 15, 16): (2, 0, 1),
    (16, 15, 16): (0, 2, 1),
    (15, 2, 16, 64): (2, 3, 0, 1),
    (13, 1024): (1, 0),
}


def concat_of(engine, channels, dtype="f16", plane=(2, 2), tag="nChw16c", **options):
    dims = (2, None, *plane)
    [dst] = sources([sum(channels)], dtype, tag, dims)
    return dnn.ConcatDesc(engine, sources(channels, dtype, tag, dims), 1, dst, **options)


def layer_on(engine, src, weights_dtype=None, attr=None):
    weights = MemoryDesc((5, *src.dims[1:]), weights_dtype or src.dtype, "any")
    dst = MemoryDesc((src.dims[0], 5), "f32")
    return FullyConnected(dnn.FullyConnectedDesc(engine, src, weights, dst, attr=attr))


def conv_on(features, attr=None, **options):
    return Convolution(MemoryDesc((4, features, 1, 1), "s8"), attr, **options)


def result_of(pd, stream, **args):
    dst = dnn.Memory(pd.engine, pd.args["dst"])
    pd.create().execute(stream, **args, dst=dst)
    return dst


def concatenated(pd, stream, arrays, order):
    args = {
        f"src_{new}": dnn.Memory.from_numpy(pd.engine, arrays[old], pd.srcs[new])
        for new, old in enumerate(order)
    }
    return result_of(pd, stream, **args)


def whole_numbers(rng, dims):
    """Their sums are exact in any order, so results can be compared for equality."""
    return rng.integers(-8, 9, dims).astype(np.float64)


@pytest.mark.parametrize("dtype", ["f16", "s8"])
@pytest.mark.parametrize("channels", ORDERS)
def test_consumers_give_the_same_result_in_the_better_order(stream, rng, channels, dtype):
    engine = stream.engine
    concat = concat_of(engine, channels, dtype, (2, 4))
    middle = concat.args["dst"]
    relu, layer = dnn.EltwiseDesc(engine, "relu", middle), layer_on(engine, middle)
    conv = Convolution(MemoryDesc((3, sum(channels), 1, 2), dtype, "OIhw16i16o"))
    better = dnn.ConcatOrder(concat, [Activation([layer]), Pooling([conv])])
    assert (better.order, better.reason) == (ORDERS[channels], None)

    arrays = [whole_numbers(rng, src.dims) for src in concat.srcs]
    matrix, filters = (whole_numbers(rng, c.weights.dims) for c in (layer, conv))
    weights = dnn.Memory.from_numpy(engine, matrix, layer.weights)
    permuted = better.permute(layer, weights=weights)["weights"]
    before = concatenated(concat, stream, arrays, range(len(channels)))
    after = concatenated(better.concat, stream, arrays, better.order)
    expected = np.einsum("nchw,ochw->no", np.concatenate(arrays, 1).clip(0), matrix)
    for src, own_weights in ((before, weights), (after, permuted)):
        activated = result_of(relu, stream, src=src)
        result = result_of(layer.desc, stream, src=activated, weights=own_weights)
        np.testing.assert_array_equal(result.numpy(), expected)

    torch = pytest.importorskip("torch")

    def with_torch(src, weights):
        src, weights = (torch.from_numpy(m.numpy().astype(np.float64)) for m in (src, weights))
        return torch.conv2d(torch.max_pool2d(src, 2), weights)

    weights = dnn.Memory.from_numpy(engine, filters, conv.weights)
    permuted = better.permute(conv, weights=weights)["weights"]
    assert torch.equal(with_torch(after, permuted), with_torch(before, weights))
    assert not torch.equal(with_torch(after, weights), with_torch(before, weights))
    np.testing.assert_array_equal(permuted.numpy(), filters[:, better.features])


@pytest.mark.parametrize(
    ("channels", "plane", "group"),
    [((8, 32), (1, 1), 8), ((3, 16, 2), (2, 2), 4), ((5, 16), (1, 1), 1)],
)
def test_int4_weights_carry_their_groups_along(stream, rng, channels, plane, group):
    engine = stream.engine
    concat = concat_of(engine, channels, "f32", plane)
    attr = Attr(
        scales={"weights": Quant(0b11, (1, group), "f16"), "src": Quant(0b10), "dst": Quant(0b10)},
        zero_points={"weights": Quant(0b11, (1, group), "u4")},
        super_scales={"weights": Quant(0b11, (1, group))},
        mins={"weights": Quant(0b11, (1, group))},
    )
    flat = MemoryDesc((2, np.prod(concat.args["dst"].dims[1:])), "f32")
    layer = layer_on(engine, flat, "u4", attr)
    better = dnn.ConcatOrder(concat, [layer])
    assert better.reason is None

    values = random_arguments(rng, layer.desc.args)
    given = {
        name: dnn.Memory.from_numpy(engine, values[name], desc)
        for name, desc in layer.desc.args.items()
        if name not in ("src", "dst")
    }
    arrays = np.split(values["src"].reshape(2, -1, *plane), np.cumsum(channels)[:-1], 1)
    src = concatenated(better.concat, stream, arrays, better.order).numpy().reshape(flat.dims)
    args = better.permute(layer, **given, src=dnn.Memory.from_numpy(engine, src))
    result = result_of(layer.desc, stream, **args).numpy()

    x, weights = dequantized(values, attr, "src"), dequantized(values, attr, "weights").T
    assert_within(result, x @ weights, gemm_error(x, weights, "f32", attr), values, attr, "f32")
    assert args["dst_scales"] is given["dst_scales"]
    for name, memory in given.items():
        np.testing.assert_array_equal(memory.numpy().astype(np.float64), values[name])


@pytest.mark.parametrize("tag", ["oihw", "hwio", "OIhw4i16o4i"])
def test_convolution_weights_in_any_layout(engine, rng, tag):
    attr = Attr(scales={"weights": Quant(0b11)}, zero_points={"src": Quant()})
    conv = Convolution(MemoryDesc((3, 19, 3, 3), "s4", tag), attr)
    better = dnn.ConcatOrder(concat_of(engine, (3, 16)), [conv])
    descs = {"weights": conv.weights, "weights_scales": MemoryDesc((3, 19, 1, 1), "f32")}
    values = random_arguments(rng, descs)
    given = {name: dnn.Memory.from_numpy(engine, values[name], d) for name, d in descs.items()}
    for name, memory in better.permute(conv, **given).items():
        assert memory.desc == descs[name]
        np.testing.assert_array_equal(memory.numpy().astype(float), np.roll(values[name], -3, 1))


def test_the_concat_keeps_its_scales_and_activation(engine):
    attr = Attr(scales={"src_0": Quant(dtype="f16")}, post_ops=[Eltwise("relu")])
    concat = concat_of(engine, (3, 0, 16), attr=attr, impl="ref")
    better = dnn.ConcatOrder(concat, [conv_on(19)]).concat
    assert [src.dims[1] for src in better.srcs] == [0, 16, 3]
    assert better.attr == Attr(scales={"src_2": Quant(dtype="f16")}, post_ops=attr.post_ops)
    assert better.impl == concat.impl


def through(attr):
    return [Pooling([conv_on(40)], attr)]


PER_CHANNEL, SINGLE = MemoryDesc((1, 40, 1, 1), "s8"), MemoryDesc((1, 1, 1, 1), "s8")


@pytest.mark.parametrize(
    ("consumers", "reason"),
    [
        ([conv_on(40), Output()], "consumers[1] is a network output"),
        ([Activation([Pooling([Output()])])], "consumers[0].consumers[0].consumers[0] is a netw"),
        ([Other("softmax")], "is softmax"),
        ([conv_on(20, groups=2)], "in 2 groups"),
        ([conv_on(40, constant_weights=False)], "not constant"),
        ([conv_on(40, Attr(zero_points={"src": Quant(2)}))], "per-channel src zero points"),
        (through(Attr(post_ops=[Prelu(2)])), "Prelu(mask=2), which depends on the order"),
        (through(Attr(post_ops=[Binary("add", PER_CHANNEL)])), "post_ops[0]=Binary"),
        (through(Attr(post_ops=[Select(SINGLE, PER_CHANNEL)])), "post_ops[0]=Select"),
        (through(Attr(post_ops=[Sum()])), "post_ops[0]=Sum"),
        (through(Attr(scales={"dst": Quant(2)})), "per-channel dst_scales"),
        (through(Attr(dropout=dnn.Dropout())), "dropout"),
        (through(Attr(rounding="stochastic")), "stochastic rounding"),
    ],
)
def test_a_consumer_that_sees_the_order_keeps_it(engine, consumers, reason):
    concat = concat_of(engine, (8, 32))
    kept = dnn.ConcatOrder(concat, consumers)
    assert reason in kept.reason
    assert (kept.concat, kept.order, kept.features.tolist()) == (concat, (0, 1), list(range(40)))


def test_what_treats_all_features_alike_may_be_fused(engine):
    post_ops = [Eltwise("relu"), Prelu(), Binary("mul", MemoryDesc((2, 1, 2, 2), "f32"))]
    consumers = through(Attr(scales={"dst": Quant()}, post_ops=post_ops))
    assert dnn.ConcatOrder(concat_of(engine, (8, 32)), consumers).order == (1, 0)


@pytest.mark.parametrize(
    ("attr", "reason"),
    [
        (
            Attr(scales={"weights": Quant(3, (1, 16))}),
            "split the groups of 16 features in weights_sc",
        ),
        (Attr(zero_points={"weights": Quant(2, (1, 32))}), "groups of 32 features in weights_zero"),
        (Attr(scales={"src": Quant(3, (1, 8))}), "vary by feature and by position"),
        (Attr(zero_points={"src": Quant(2)}), "per-channel src zero points"),
    ],
)
def test_quantization_that_cannot_follow_keeps_the_order(engine, attr, reason):
    layer = layer_on(engine, MemoryDesc((2, 40), "s8"), "u4", attr)
    kept = dnn.ConcatOrder(concat_of(engine, (8, 32), plane=(1, 1)), [layer])
    assert reason in kept.reason
    weights = dnn.Memory(engine, layer.weights)
    assert kept.permute(layer, weights=weights) == {"weights": weights}


def test_a_layer_over_the_last_axis_keeps_the_order(engine):
    src, weights = MemoryDesc((2, 40, 1, 40), "f16"), MemoryDesc((5, 40), "f16")
    layer = dnn.FullyConnectedDesc(engine, src, weights, MemoryDesc((2, 40, 1, 5), "f16"))
    kept = dnn.ConcatOrder(concat_of(engine, (8, 32), plane=(1, 40)), [FullyConnected(layer)])
    assert "sums over the last axis" in kept.reason


def test_a_concat_with_nothing_to_gain_keeps_its_order(engine):
    def reason(concat):
        return dnn.ConcatOrder(concat, [conv_on(concat.args["dst"].dims[1])]).reason

    blocked = concat_of(engine, (8, 32))
    dst, first = blocked.args["dst"], blocked.srcs[0]
    assert "along axis 2" in reason(dnn.ConcatDesc(engine, [first, first], 2))
    assert "no blocks of features" in reason(concat_of(engine, (8, 32), tag="nhwc"))
    for tag in ("nchw", "nChw8c", "nCwh16c"):
        mixed = dnn.ConcatDesc(engine, [first, MemoryDesc((2, 32, 2, 2), "f16", tag)], 1, dst)
        assert "all need one blocked layout" in reason(mixed)
    assert "in_place=(0,)" in reason(concat_of(engine, (8, 32), in_place=[0]))
    for channels in ((32, 8), (16, 32), (3, 5), (3, 0), (0, 0)):
        assert "no input of whole blocks of 16 follows" in reason(concat_of(engine, channels))


def test_bad_arguments_are_named(engine):
    concat, conv = concat_of(engine, (8, 32)), conv_on(40, Attr(scales={"weights": Quant(2)}))
    better = dnn.ConcatOrder(concat, [conv])
    weights = dnn.Memory(engine, conv.weights)
    for call, message in (
        (lambda: dnn.ConcatOrder(concat, []), "at least one value from dnnpy.consumers"),
        (lambda: dnn.ConcatOrder(concat, ["relu"]), r"consumers\[0\]='relu' is not from"),
        (lambda: dnn.ConcatOrder(concat, [conv_on(80)]), "do not take the concat's 40 features"),
        (lambda: Convolution(MemoryDesc((4, 40), "s8")), r"not \[OC, IC, spatial"),
        (lambda: conv_on(40, groups=0), "groups=0 must be at least 1"),
        (lambda: FullyConnected(concat), "desc must be a dnnpy.FullyConnectedDesc"),
        (lambda: better.permute(conv_on(40), weights=weights), "that this order was chosen for"),
        (lambda: better.permute(conv, weights=weights), "weights_scales is missing"),
        (lambda: better.permute(conv, weights=weights, weights_scales=weights), "scales has dims"),
    ):
        with pytest.raises(dnn.InvalidArguments, match=message):
            call()


def test_the_example_gets_one_result_in_both_orders(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/concat_order.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "[112, 288, 64, 64]" in output and "[288, 64, 64, 112]" in output
    assert int(re.search(r"of (\d+) values, are equal: True", output)[1]) > 50


@pytest.mark.parametrize(("kind", "groups"), [(CONV, None), (CONV, 1), (DECONV, None)])
def test_real_convolutions_give_torchs_result_through_pooling(stream, rng, kind, groups):
    engine, scales = stream.engine, {"weights": Quant(0b11 if groups else 0b1)}
    concat = concat_of(engine, (5, 32), "s8", plane=(4, 4))
    joined = concat.args["dst"]
    _, arguments = problem(
        kind, 2, (37, 6), (4, 4), (3, 3), "s8:s8:f32", "aBcd16b:any:any",
        groups=groups, padding=1, scales=scales,
    )  # fmt: skip
    pd = kind(engine, **arguments)
    pool = dnn.PoolingDesc(engine, "max", joined, joined, kernel=3, padding=1)
    layer = Convolution(pd)
    better = dnn.ConcatOrder(concat, [Pooling([layer], pool.attr)])
    assert better.order == (1, 0)

    arrays = [whole_numbers(rng, src.dims) for src in concat.srcs]
    values = {name: whole_numbers(rng, d.dims) for name, d in pd.args.items() if "weights" in name}
    constants = {
        name: dnn.Memory.from_numpy(engine, x, pd.args[name]) for name, x in values.items()
    }
    x = result_of(pool, stream, src=concatenated(better.concat, stream, arrays, better.order))
    result = result_of(pd, stream, src=x, **better.permute(layer, **constants)).numpy()
    maxima = torch.max_pool2d(torch.tensor(np.concatenate(arrays, 1)), 3, 1, 1).numpy()
    weights = values["weights"] * values["weights_scales"]
    np.testing.assert_array_equal(result, by_torch(kind, maxima, weights, result.shape, arguments))


def test_a_real_convolution_in_groups_keeps_the_order(engine):
    pd = CONV(engine, **problem(CONV, 2, (20, 4), (2, 2), (1, 1), "f16:f16:f16", groups=2)[1])
    assert "in 2 groups" in dnn.ConcatOrder(concat_of(engine, (8, 32)), [Convolution(pd)]).reason
    with pytest.raises(dnn.InvalidArguments, match="its own attr and groups"):
        Convolution(pd, groups=2)
