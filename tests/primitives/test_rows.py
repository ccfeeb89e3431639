"""Softmax and RMS norm, against float64 numpy."""

import harness
import numpy as np
import pytest

import dnnpy as dnn
from dnnpy import RUNTIME, MemoryDesc, Quant
from dnnpy.post_ops import Binary, Sum

# One lane, a partial chunk, several rows to a group, a row that is kept, and one read again.
SHAPES = [((3, 1), "f32"), ((2, 35, 77), "bf16"), ((3, 4096), "f16"), ((2, 9001), "f32")]


def each_kernel(make):
    impls = make(None).impls
    assert len(impls) >= 2
    return [make(impl) for impl in impls]


def softmax(x, axis=-1, offset=None):
    x = np.moveaxis(x, axis, -1)
    if offset is not None:
        queries, keys = np.indices(x.shape[-2:])
        x = np.where(keys <= queries + offset, x, -np.inf)
    with np.errstate(invalid="ignore"):
        powers = np.exp(x - x.max(axis=-1, keepdims=True))
        return np.moveaxis(np.nan_to_num(powers / powers.sum(-1, keepdims=True)), -1, axis)


def rms_norm(x, weights, epsilon):
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + epsilon) * weights


def check(pd, stream, values, exact, descs=None):
    result = harness.execute(pd, stream, values, descs)["dst"]
    error = np.abs(exact) * 2.0**-23 * (16 + np.sqrt(max(exact.shape)))
    harness.assert_within(result, exact, error, values, pd.attr, pd.args["dst"].dtype)


@pytest.mark.parametrize(("dims", "dtype"), SHAPES)
def test_softmax(engine, stream, rng, dims, dtype):
    src = MemoryDesc(dims, dtype)
    values = harness.random_arguments(rng, {"src": src})
    for pd in each_kernel(lambda impl: dnn.SoftmaxDesc(engine, src, scale=-1.5, impl=impl)):
        check(pd, stream, values, softmax(values["src"] * -1.5))


def test_softmax_along_a_blocked_axis_with_quantization(engine, stream, rng):
    src, dst = MemoryDesc((2, 21, 3), "s8", "aBc16b"), MemoryDesc((2, 21, 3), "u8", "any")
    attr = dnn.Attr(scales={"src": Quant(0b100), "dst": Quant()})
    for pd in each_kernel(lambda impl: dnn.SoftmaxDesc(engine, src, dst, 1, attr, impl=impl)):
        values = harness.random_arguments(rng, pd.args) | {"dst_scales": np.full((1, 1, 1), 2**-8)}
        check(pd, stream, values, softmax(harness.dequantized(values, attr, "src"), axis=1))


def test_causal_softmax_at_any_length_ignores_what_it_hides(engine, stream, rng):
    src = MemoryDesc((2, RUNTIME, RUNTIME), "f32", strides=(4096, 512, 1))
    for pd in each_kernel(lambda impl: dnn.SoftmaxDesc(engine, src, src, causal=True, impl=impl)):
        pd.create()
        built = engine.programs_built
        for queries, keys, offset in [
            (1, 1, 0),
            (5, 5, 0),
            (3, 300, 250),
            (7, 9, -2),
            (2, 4, 2**31 - 1),
        ]:
            desc = MemoryDesc((2, queries, keys), "f32", strides=src.strides)
            x = harness.random_values(rng, "src", desc)
            exact = softmax(x, offset=offset)
            values = {"src": np.where(exact == 0, np.nan, x), "causal_offset": [[[offset]]]}
            check(pd, stream, values, exact, {"src": desc, "dst": desc})
        assert engine.programs_built == built


def test_softmax_in_place_survives_extreme_values(engine, stream):
    x = np.zeros((4, 20), np.float32)
    x[0, :2], x[1], x[2, 1:], x[3, 5] = 3e37, -3e37, -np.inf, np.nan
    expected = [[0.5] * 2 + [0] * 18, [0.05] * 20, [1] + [0] * 19, [np.nan] * 20]
    desc = MemoryDesc(x.shape, "f32")
    for pd in each_kernel(lambda i: dnn.SoftmaxDesc(engine, desc, scale=0.3, causal=True, impl=i)):
        memory = dnn.Memory.from_numpy(engine, x)
        pd.create().execute(stream, src=memory, dst=memory, causal_offset=19)
        np.testing.assert_allclose(memory.numpy(), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("keys", "scale", "offset", "log", "inf_as_zero"),
    [
        (77, 1.5, None, False, True),
        (77, -0.5, 40, True, False),
        (5, 1, -2, True, True),
        (9001, -2, 8000, False, True),
        (9001, 3, None, True, True),
    ],
)
def test_log_softmax_and_masked_rows(engine, stream, rng, keys, scale, offset, log, inf_as_zero):
    x = (rng.normal(size=(8, keys)) * 30).astype(np.float32)  # Many powers underflow in f32.
    masked = -np.inf * scale
    x[3], x[4, 1:], x[5, ::2], x[6] = masked, masked, masked, masked
    x[6, 1] = np.nan
    queries, columns = np.indices(x.shape)
    visible = columns <= queries + (keys if offset is None else offset)
    logits = np.where(visible, x.astype(float) * scale, -np.inf)
    with np.errstate(invalid="ignore"):
        exact = np.where(visible, logits - np.logaddexp.reduce(logits, 1, keepdims=True), -np.inf)
    exact = exact if log else np.exp(exact)
    if inf_as_zero:
        exact[np.all(logits == -np.inf, axis=1)] = 0
    src, causal = dnn.Memory.from_numpy(engine, x), offset is not None
    options = {"scale": scale, "causal": causal, "log": log, "inf_as_zero": inf_as_zero}
    for pd in each_kernel(lambda impl: dnn.SoftmaxDesc(engine, src.desc, **options, impl=impl)):
        dst = dnn.Memory.from_numpy(engine, np.full_like(x, 7))
        pd.create().execute(stream, src=src, dst=dst, **{"causal_offset": offset} if causal else {})
        np.testing.assert_allclose(dst.numpy(), exact, rtol=2e-6, atol=2e-6, err_msg=pd.impl)
        assert np.array_equal(dst.numpy()[3] == 0, exact[3] == 0)


def test_verbose_lines_name_the_softmax_algorithm(engine, caplog, request):
    request.addfinalizer(lambda: dnn.set_verbose("none"))
    dnn.set_verbose("profile_create")
    dnn.SoftmaxDesc(engine, MATRIX, log=True).create()
    dnn.SoftmaxDesc(engine, MATRIX, inf_as_zero=True).create()
    assert ",alg:softmax_log axis:1 " in caplog.text
    assert ",alg:softmax_accurate_inf_as_zero axis:1 " in caplog.text


@pytest.mark.parametrize(("dims", "dtype"), SHAPES)
def test_rms_norm(engine, stream, rng, dims, dtype):
    descs = {"src": MemoryDesc(dims, dtype), "weights": MemoryDesc(dims[-1:], dtype)}
    values = harness.random_arguments(rng, descs)
    values["src"] *= 1024  # The squares overflow f16.
    for pd in each_kernel(lambda impl: dnn.RmsNormDesc(engine, **descs, epsilon=1e5, impl=impl)):
        check(pd, stream, values, rms_norm(values["src"], values["weights"], 1e5))


def test_rms_norm_with_runtime_rows_weights_per_head_and_post_ops(engine, stream, rng):
    def descs(tokens):
        src = MemoryDesc((tokens, 3, 20), "f32", strides=(80, 20, 1))
        return {"src": src, "dst": MemoryDesc(src.dims, "f16")}

    weights = MemoryDesc((3, 20), "bf16")
    attr = dnn.Attr(post_ops=[Binary("add", MemoryDesc((1, 1, 20), "f32")), Sum()])
    problem = descs(RUNTIME) | {"weights": weights, "attr": attr}
    for pd in each_kernel(lambda impl: dnn.RmsNormDesc(engine, **problem, impl=impl)):
        for tokens in (1, 150):
            values = harness.random_arguments(rng, {**pd.args, **descs(tokens)})
            exact = rms_norm(values["src"], values["weights"], 1e-5)
            check(pd, stream, values, exact, descs(tokens))


def test_rms_norm_in_place_without_weights(engine, stream, rng):
    x = rng.normal(size=(5, 700)).astype(np.float32)
    x[2] = 0
    desc = MemoryDesc(x.shape, "f32")
    for pd in each_kernel(lambda impl: dnn.RmsNormDesc(engine, desc, impl=impl)):
        memory = dnn.Memory.from_numpy(engine, x)
        pd.create().execute(stream, src=memory, dst=memory)
        np.testing.assert_allclose(memory.numpy(), rms_norm(x.astype(float), 1, 1e-5), rtol=3e-6)


MATRIX = MemoryDesc((2, 3), "f32")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda e: dnn.SoftmaxDesc(e, MATRIX, axis=2), "axis=2 is not an axis"),
        (lambda e: dnn.SoftmaxDesc(e, MATRIX, scale=0), "scale=0 must be from"),
        (lambda e: dnn.SoftmaxDesc(e, MATRIX, MemoryDesc((3, 2), "f32")), "must be equal"),
        (lambda e: dnn.RmsNormDesc(e, MATRIX, MemoryDesc((2,), "f32")), "weights has dims"),
        (lambda e: dnn.RmsNormDesc(e, MATRIX, epsilon=-1), "epsilon=-1 must be at least 0"),
        (lambda e: dnn.RmsNormDesc(e, MemoryDesc((), "f32")), "rank 0"),
    ],
)
def test_bad_descriptors(engine, make, message):
    with pytest.raises(dnn.InvalidArguments, match=message):
        make(engine)
