"""Binary, eltwise and its gradient, against float64 numpy."""

import harness
import numpy as np
import pytest

import dnnpy as dnn
from dnnpy import RUNTIME, MemoryDesc, Quant
from dnnpy.post_ops import Binary, Eltwise, Sum

IMPLS = ["vector", "ref"]
TWIN = "_use_dst_for_bwd"
PARAMETERS = {
    "clip": (-0.5, 0.75), "clip_v2": (-0.5, 0.75), "elu": (1.5, 0), "hardsigmoid": (0.5, 0.25),
    "hardswish": (0.5, 0.25), "linear": (-2, 3), "pow": (2, 1.5), "relu": (0.25, 0),
    "soft_relu": (-2, 0), "swish": (1.5, 0),
}  # fmt: skip
TWINS = [alg + TWIN for alg in ("clip_v2", "elu", "exp", "logistic", "relu", "sqrt", "tanh")]


def check_binary(pd, alg, stream, rng, descs=None, misalign=0):
    values = harness.random_arguments(rng, {**pd.args, **(descs or {})})
    result = harness.execute(pd, stream, values, descs, misalign)["dst"]
    first, second = (harness.dequantized(values, pd.attr, name) for name in ("src_0", "src_1"))
    if alg == "select":
        exact = np.where(values["cond"] != 0, first, second)
    else:
        exact = harness.BINARY[alg](first, second).astype(np.float64)
    error = (np.abs(first) + np.abs(second)) * 2.0**-22 * bool(pd.attr.scales)
    harness.assert_within(result, exact, error, values, pd.attr, pd.args["dst"].dtype)


@pytest.mark.parametrize("alg", harness.BINARY)
def test_each_binary_algorithm(engine, stream, rng, alg):
    descs = MemoryDesc((5, 1), "s8"), MemoryDesc((1, 19), "s8"), MemoryDesc((5, 19), "f32")
    values = {"src_0": np.arange(-2.0, 3)[:, None], "src_1": rng.choice([-2.0, 1, 3], (1, 19))}
    result = harness.execute(dnn.BinaryDesc(engine, alg, *descs), stream, values)["dst"]
    np.testing.assert_allclose(result, harness.BINARY[alg](*values.values()), rtol=4e-7)


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.parametrize(
    ("src_0", "src_1", "dst"),
    [
        (((3, 7001), "f32"), ((3, 7001), "f32"), ((3, 7001), "f32")),
        (((2, 17, 3, 5), "f16", "nhwc"), ((1, 17, 1, 1), "f32"), ((2, 17, 3, 5), "f16", "any")),
        (((2, 1, 24), "bf16"), ((1, 900, 24), "bf16", "acb"), ((2, 900, 24), "bf16")),
        (((2, 19, 3), "s8", "aBc16b"), ((2, 19, 3), "u8", "any"), ((2, 19, 3), "s8", "any")),
        (((2, 32, 3), "f32", "aBc16b"), ((1, 1, 1), "f32"), ((2, 32, 3), "f16", "aBc16b")),
        (((3, 5), "s4"), ((3, 5), "f8_e4m3"), ((3, 5), "s4")),
        (((), "f32"), ((), "f32"), ((), "f32")),
    ],
)
def test_binary_layouts_and_broadcasts(engine, stream, rng, impl, src_0, src_1, dst):
    descs = (MemoryDesc(*each) for each in (src_0, src_1, dst))
    check_binary(dnn.BinaryDesc(engine, "sub", *descs, impl=impl), "sub", stream, rng)


def test_an_empty_dst_writes_nothing(engine, stream, rng):
    check_binary(dnn.BinaryDesc(engine, "add", f32(0, 4), f32(1, 4), f32(0, 4)), "add", stream, rng)


@pytest.mark.parametrize("impl", IMPLS)
def test_select_with_scales_and_post_ops(engine, stream, rng, impl):
    full = MemoryDesc((3, 20, 6), "f32", "acb")
    attr = dnn.Attr(
        scales={"src_0": Quant(), "src_1": Quant(0b110, (8, 1)), "dst": Quant(0b001)},
        zero_points={"src_1": Quant(0b100)},
        post_ops=[
            Sum(0.5),
            Eltwise("relu", 0.5),
            Binary("add", MemoryDesc(full.dims, "f16", "any")),
        ],
    )
    second, cond = MemoryDesc(full.dims, "u8"), MemoryDesc((3, 1, 6), "u4")
    pd = dnn.BinaryDesc(engine, "select", full, second, full, attr, cond=cond, impl=impl)
    assert pd.args["post_op_2"].tag == "acb"
    values = harness.random_arguments(rng, pd.args) | {"cond": rng.integers(0, 2, cond.dims)}
    result = harness.execute(pd, stream, values)["dst"]
    sources = (harness.dequantized(values, attr, name) for name in ("src_0", "src_1"))
    exact = np.where(values["cond"] != 0, *sources)
    harness.assert_within(result, exact, np.abs(exact) * 2.0**-22, values, attr, "f32")


def test_runtime_dims_build_nothing_more(engine, stream, rng):
    def descs(rows, columns):
        full = MemoryDesc((rows, columns), "f16")
        return {"src_0": full, "src_1": MemoryDesc((1, columns), "f16"), "dst": full}

    pd = dnn.BinaryDesc(engine, "mul", **descs(RUNTIME, RUNTIME))
    pd.create()
    built = engine.programs_built
    for shape in [(1, 8), (7, 48), (300, 64)]:
        check_binary(pd, "mul", stream, rng, descs(*shape))
    assert engine.programs_built == built
    check_binary(pd, "mul", stream, rng, descs(5, 13), misalign=1)


def test_residual_add_in_place_and_a_number_as_source(engine, stream, rng):
    values = rng.normal(size=(2, 4, 37)).astype(np.float32)
    x, y = (dnn.Memory.from_numpy(engine, each) for each in values)
    add = dnn.BinaryDesc(engine, "add", x.desc, y.desc, x.desc).create()
    add.execute(stream, src_0=x, src_1=y, dst=x)
    scale = dnn.BinaryDesc(engine, "mul", x.desc, MemoryDesc((1, 1), "f32"), x.desc).create()
    scale.execute(stream, src_0=x, src_1=4, dst=x)
    np.testing.assert_array_equal(x.numpy(), values.sum(axis=0) * 4)


def test_channels_last_is_walked_in_memory_order(engine):
    full, bias = MemoryDesc((2, 16, 3, 5), "f32", "nhwc"), MemoryDesc((1, 16, 1, 1), "f32")
    assert "becomes 30x16" in dnn.BinaryDesc(engine, "add", full, bias, full).explain()


def inputs(rng, alg):
    """Both tails and the middle, with a partial last chunk. None lies at a kink."""
    x = np.concatenate([rng.normal(size=60), rng.normal(size=20) * 8, [-80, -30, 30, 80, 1e-3]])
    return harness.rounded(np.abs(x) if alg in ("log", "pow", "sqrt") else x, "f32")


@pytest.mark.parametrize("alg", harness.ELTWISE)
def test_each_eltwise_algorithm(engine, stream, rng, alg):
    x, (alpha, beta) = inputs(rng, alg), PARAMETERS.get(alg, (0, 0))
    pd = dnn.EltwiseDesc(engine, alg, MemoryDesc(x.shape, "f32"), alpha=alpha, beta=beta)
    result = harness.execute(pd, stream, {"src": x})["dst"]
    np.testing.assert_allclose(result, harness.ELTWISE[alg](x, alpha, beta), rtol=1e-5, atol=2e-7)


@pytest.mark.parametrize("alg", [*(alg for alg in harness.ELTWISE if alg != "round"), *TWINS])
def test_each_gradient_is_the_slope_of_its_function(engine, stream, rng, alg):
    base = alg.removesuffix(TWIN)
    x, (alpha, beta) = inputs(rng, base), PARAMETERS.get(base, (0, 0))
    before, at, after = (harness.ELTWISE[base](x + h, alpha, beta) for h in (-1e-7, 0, 1e-7))
    desc = MemoryDesc(x.shape, "f32")
    pd = dnn.EltwiseBackwardDesc(engine, alg, desc, desc, alpha=alpha, beta=beta)
    data = {"src": x} if alg == base else {"dst": at}
    values = data | {"diff_dst": harness.rounded(rng.normal(size=x.shape), "f32")}
    result = harness.execute(pd, stream, values)["diff_src"]
    expected = values["diff_dst"] * (after - before) / 2e-7
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("alg", "slopes"), [("clip", [0, 1, 1, 0]), ("clip_v2", [0, 1, 0, 0]), ("relu", [0, 1, 1, 1])]
)
def test_gradients_at_kinks(engine, stream, alg, slopes):
    desc = MemoryDesc((4,), "bf16")
    pd = dnn.EltwiseBackwardDesc(engine, alg, desc, desc, alpha=0, beta=2, impl="ref")
    result = harness.execute(pd, stream, {"src": [0, 1, 2, 3], "diff_dst": [1, 1, 1, 1]})
    np.testing.assert_array_equal(result["diff_src"], slopes)


@pytest.mark.parametrize("impl", IMPLS)
def test_eltwise_leaves_padding_zero_and_takes_post_ops(engine, stream, rng, impl):
    attr = dnn.Attr(post_ops=[Binary("mul", MemoryDesc((1, 5, 1, 1), "f32"))])
    src = MemoryDesc((2, 5, 3, 3), "bf16", "nChw8c")
    pd = dnn.EltwiseDesc(engine, "exp", src, attr=attr, impl=impl)
    assert pd.args["dst"] == src
    values = harness.random_arguments(rng, pd.args)
    result = harness.execute(pd, stream, values)["dst"]
    harness.assert_within(result, np.exp(values["src"]), 0, values, attr, "bf16")


def test_dropout_does_not_depend_on_the_layout(engine, stream):
    values = {"src": np.ones((6, 40)), "dropout_probability": [[0.5]], "dropout_seed": [[7]]}
    attr = dnn.Attr(dropout=dnn.Dropout())
    pds = (
        dnn.EltwiseDesc(engine, "relu", MemoryDesc((6, 40), "f32", tag), attr=attr)
        for tag in ("ab", "ba")
    )
    rows, columns = (harness.execute(pd, stream, values)["dst"] for pd in pds)
    assert set(rows.flat) == {0, 2}
    np.testing.assert_array_equal(rows, columns)


def f32(*dims):
    return MemoryDesc(dims, "f32")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda e: dnn.BinaryDesc(e, "xor", f32(2), f32(2), f32(2)), "alg='xor' is not one of"),
        (lambda e: dnn.BinaryDesc(e, "add", f32(2), f32(3), f32(2)), "src_1 has dims"),
        (lambda e: dnn.BinaryDesc(e, "add", f32(2, 3), f32(3), f32(2, 3)), "needs the rank"),
        (lambda e: dnn.BinaryDesc(e, "add", f32(1), f32(1), f32(2)), "1 in every source"),
        (lambda e: dnn.BinaryDesc(e, "select", f32(2), f32(2), f32(2)), "needs a cond"),
        (lambda e: dnn.BinaryDesc(e, "add", f32(2), f32(2), f32(2), cond=f32(2)), "no other alg"),
        (lambda e: dnn.EltwiseDesc(e, "relu", f32(2), f32(3)), "must be equal"),
        (lambda e: dnn.EltwiseDesc(e, "relu", [2]), "src must be a MemoryDesc"),
        (lambda e: dnn.EltwiseBackwardDesc(e, "round", f32(2), f32(2)), "no derivative"),
    ],
)
def test_bad_descriptors(engine, make, message):
    with pytest.raises(dnn.InvalidArguments, match=message):
        make(engine)
