"""Reductions, layer norm and group norm, against torch in float64."""

import harness
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch_layers import ULP, check, each_kernel, functional, tensors, torch

import dnnpy as dnn
from dnnpy import RUNTIME, Quant
from dnnpy import MemoryDesc as Desc

PLAIN = {"max": torch.amax, "min": torch.amin, "sum": torch.sum, "mean": torch.mean}
NORMS = ["norm_lp_max", "norm_lp_sum", "norm_lp_power_p_max", "norm_lp_power_p_sum"]


def reduced(alg, x, dims, p, epsilon):
    axes = [axis for axis, extent in enumerate(dims) if extent == 1]
    x = torch.from_numpy(x)
    if alg in PLAIN:
        return PLAIN[alg](x, axes, keepdim=True).numpy()
    if alg == "mul":
        return x.numpy().prod(tuple(axes), keepdims=True)
    total = torch.linalg.vector_norm(x, p, axes, keepdim=True) ** p
    total = total.clamp(min=epsilon) if alg.endswith("max") else total + epsilon
    return (total if "power" in alg else total ** (1 / p)).numpy()


def check_reduction(pd, stream, rng, alg, p=1, epsilon=0, descs=None):
    values = harness.random_arguments(rng, {**pd.args, **(descs or {})})
    if alg == "mul":
        values["src"] = np.float32(rng.choice([-1, 1], values["src"].shape) + values["src"] / 64)
    x, dims = harness.dequantized(values, pd.attr, "src").astype(float), values["dst"].shape
    error = 0 if alg in ("max", "min") else 16 * ULP * reduced(alg, abs(x), dims, p, epsilon)
    check(pd, stream, values, reduced(alg, x, dims, p, epsilon), error, descs)


@harness.few_examples(12)
@given(st.sampled_from([*PLAIN, *NORMS]), st.sampled_from([1, 2, 2.5]), st.data())
def test_any_reduction(stream, alg, p, data):
    dims = data.draw(st.lists(st.sampled_from([2, 3, 8, 21]), min_size=2, max_size=4))
    mask = data.draw(st.integers(1, 2 ** len(dims) - 1))
    made = [1 if mask >> axis & 1 else extent for axis, extent in enumerate(dims)]
    descs = data.draw(tensors(dims, made))
    for pd in each_kernel(dnn.ReductionDesc, stream.engine, alg, *descs, p=p, epsilon=3):
        check_reduction(pd, stream, np.random.default_rng(0), alg, p, 3)


@pytest.mark.parametrize(
    ("alg", "src", "dst"),
    [
        ("sum", (300_007,), (1,)),
        ("max", (2, 5003, 19), (2, 1, 19)),
        ("mean", (70, 3, 1101), (1, 3, 1)),
        ("mul", (3, 2, 3, 1100), (1, 2, 1, 1100)),
    ],
)
def test_splits_and_wide_rows(engine, stream, rng, alg, src, dst):
    for pd in each_kernel(dnn.ReductionDesc, engine, alg, Desc(src, "f32"), Desc(dst, "f32")):
        check_reduction(pd, stream, rng, alg)


def test_a_quantized_mean_over_any_number_of_tokens(engine, stream, rng):
    src, dst = Desc((RUNTIME, RUNTIME, 48), "u8"), Desc((RUNTIME, 1, 48), "f16")
    attr = dnn.Attr(scales={"src": Quant(0b100)}, zero_points={"src": Quant()})
    pd = dnn.ReductionDesc(engine, "mean", src, dst, attr)
    pd.create()
    built = engine.programs_built
    for batch, tokens in [(1, 1), (3, 17), (2, 3000)]:
        descs = {"src": Desc((batch, tokens, 48), "u8"), "dst": Desc((batch, 1, 48), "f16")}
        check_reduction(pd, stream, rng, "mean", descs=descs)
    assert engine.programs_built == built


def test_nan_spreads_and_an_empty_axis_gives_the_identity(engine, stream):
    x = np.full((3, 21), -np.inf)
    x[0, 20], x[1, 3] = np.nan, 5
    for pd in each_kernel(
        dnn.ReductionDesc, engine, "max", Desc(x.shape, "f32"), Desc((3, 1), "f32")
    ):
        result = harness.execute(pd, stream, {"src": x})["dst"]
        np.testing.assert_array_equal(result.ravel(), [np.nan, 5, -np.inf])
    pd = dnn.ReductionDesc(engine, "mul", Desc((2, 0), "f32"), Desc((2, 1), "f32"))
    assert harness.execute(pd, stream, {"src": np.ones((2, 0))})["dst"].tolist() == [[1], [1]]


def check_norm(pd, stream, values, groups=None, descs=None):
    x = torch.from_numpy(harness.dequantized(values, pd.attr, "src"))
    shape = (-1, *[1] * (x.ndim - 2)) if groups else (-1,)
    weights, bias = (np.reshape(values.get(n, v), shape) for n, v in (("weights", 1), ("bias", 0)))
    if "mean" in values:
        mean, variance = (
            values[name].repeat(x.shape[1] // groups, 1).reshape(len(values[name]), *shape)
            if groups
            else values[name][..., None]
            for name in ("mean", "variance")
        )
        y = (x.numpy() - mean) / np.sqrt(variance + 1e-5)
    elif groups:
        y = functional.layer_norm(sets := x.reshape(len(x), groups, -1), sets.shape[-1:])
        y = y.reshape(x.shape).numpy()
    else:
        y = functional.layer_norm(x, x.shape[-1:]).numpy()
    error = 32 * ULP * ((abs(y) + 1) * abs(weights) + abs(bias))
    check(pd, stream, values, y * weights + bias, error, descs)


@harness.few_examples(10)
@given(st.sampled_from([0, 1, 3]), st.sampled_from([2, 7, 8]), st.data())
def test_any_norm(stream, groups, size, data):
    space = data.draw(st.lists(st.sampled_from([1, 3, 8, 19]), max_size=3))
    dims = (2, size * (groups or 1), *space)
    src, dst, attr = data.draw(tensors(dims, dims))
    operand = st.sampled_from([Desc((dims[1 if groups else -1],), "f16"), None])
    kind, options = (dnn.GroupNormDesc, {"groups": groups}) if groups else (dnn.LayerNormDesc, {})
    descs = src, data.draw(operand), data.draw(operand), dst, attr
    for pd in each_kernel(kind, stream.engine, *descs, **options):
        check_norm(pd, stream, harness.random_arguments(np.random.default_rng(0), pd.args), groups)


@pytest.mark.parametrize(
    ("dims", "tag", "groups"),
    [
        ((5, 771), "ab", None),
        ((2, 9001), "ab", None),
        ((2, 4, 150, 151), "abcd", 2),
        ((2, 20, 70, 71), "acdb", 2),
    ],
)
def test_a_mean_far_from_zero_costs_no_precision(engine, stream, rng, dims, tag, groups):
    x = 1e5 + rng.normal(size=dims)
    x[0].flat[0] = 1.001e5  # An outlier, where a plain shift would take its origin.
    kind, options = (dnn.GroupNormDesc, {"groups": groups}) if groups else (dnn.LayerNormDesc, {})
    for pd in each_kernel(kind, engine, Desc(dims, "f32", tag), **options):
        check_norm(pd, stream, {"src": harness.rounded(x, "f32")}, groups)


@pytest.mark.parametrize(("groups", "dims"), [(None, (2, 12)), (3, (1, 3))])
def test_given_statistics(engine, stream, rng, groups, dims):
    kind, options = (dnn.GroupNormDesc, {"groups": groups}) if groups else (dnn.LayerNormDesc, {})
    given_ones = dict.fromkeys(("mean", "variance"), Desc(dims, "f32"))
    src, weights = Desc((2, 12, 12), "f16", "acb"), Desc((12,), "f32")
    for pd in each_kernel(kind, engine, src, weights, **given_ones, **options):
        values = harness.random_arguments(rng, pd.args)
        check_norm(pd, stream, values | {"variance": abs(values["variance"])}, groups)


def test_group_norm_in_place_at_any_batch(engine, stream, rng):
    weights = dnn.Memory.from_numpy(engine, np.float32(rng.normal(size=16)))
    src = Desc((RUNTIME, 16, 5, 8), "f32")
    norm = dnn.GroupNormDesc(engine, src, weights.desc, groups=4).create()
    built = engine.programs_built
    for batch in (1, 3):
        x = np.float32(rng.normal(size=(batch, 16, 5, 8)))
        memory = dnn.Memory.from_numpy(engine, x)
        norm.execute(stream, src=memory, weights=weights, dst=memory)
        inputs = torch.tensor(x).double(), 4, torch.tensor(weights.numpy()).double()
        np.testing.assert_allclose(memory.numpy(), functional.group_norm(*inputs), 2e-6, 2e-6)
    assert engine.programs_built == built


ROWS, COLUMN = Desc((4, 6), "f32"), Desc((4, 1), "f32")


@pytest.mark.parametrize(
    ("kind", "args", "options", "message"),
    [
        (dnn.ReductionDesc, ("sum", ROWS, ROWS), {}, "no axis is reduced"),
        (
            dnn.ReductionDesc,
            ("sum", ROWS, Desc((4, 2), "f32")),
            {},
            "must be src's, or stated as 1",
        ),
        (dnn.ReductionDesc, ("norm_lp_sum", ROWS, COLUMN), {"p": 0.5}, "p=0.5 must be"),
        (dnn.GroupNormDesc, (ROWS,), {"groups": 4}, "must divide src's 6 channels"),
        (dnn.GroupNormDesc, (ROWS, COLUMN), {"groups": 2}, r"needs \(6,\)"),
        (dnn.LayerNormDesc, (ROWS,), {"mean": COLUMN}, "both mean and variance"),
        (dnn.LayerNormDesc, (ROWS, None, Desc((4,), "f32")), {}, "bias has dims"),
    ],
)
def test_bad_descriptors(engine, kind, args, options, message):
    with pytest.raises(dnn.InvalidArguments, match=message):
        kind(engine, *args, **options)
