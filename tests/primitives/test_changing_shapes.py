"""Concrete shapes that share programs, RUNTIME dims in views and concat, and overlapping inputs."""

import numpy as np
import pytest
from harness import execute, random_arguments

import dnnpy as dnn
from dnnpy import RUNTIME, Attr, Memory, Quant
from dnnpy import MemoryDesc as Desc
from dnnpy.post_ops import Eltwise

WIDTH, HEADS = 64, 2


def encode(stream, table, matrix, ids):
    """One layer of a sentence encoder, with a descriptor for each concrete shape."""
    engine, (batch, length), size = stream.engine, ids.shape, WIDTH // HEADS

    def run(pd, **args):
        args["dst"] = Memory(engine, pd.args["dst"])
        pd.create().execute(stream, **args)
        return args["dst"]

    def matmul(a, b):
        dst = Desc((*a.desc.dims[:-1], b.desc.dims[-1]), "f32")
        return run(dnn.MatmulDesc(engine, a.desc, b.desc, dst), src=a, weights=b)

    def moved(x, dims, order):
        view = x.view(x.desc.reshape(dims).permute(order))
        return dnn.reorder(stream, view, Desc(view.desc.dims, "f32"))

    tokens, indices = Desc((batch, length, WIDTH), "f32"), Memory.from_numpy(engine, ids)
    x = run(dnn.GatherDesc(engine, table.desc, indices.desc, tokens), src=table, indices=indices)
    projected, by_head = matmul(x, matrix), (batch, length, HEADS, size)
    q, k = moved(projected, by_head, (0, 2, 1, 3)), moved(x, by_head, (0, 3, 1, 2))
    scores = matmul(q, k)
    odds = run(dnn.SoftmaxDesc(engine, scores.desc, scale=0.01), src=scores)
    mixed = moved(matmul(odds, q), q.desc.dims, (0, 2, 1, 3)).view(tokens)
    fused = run(dnn.AttentionDesc(engine, *[q.desc] * 4), query=q, key=q, value=q)
    x = run(dnn.BinaryDesc(engine, "add", tokens, tokens, tokens), src_0=x, src_1=mixed)
    x = run(dnn.LayerNormDesc(engine, tokens), src=x)
    x = run(dnn.ConcatDesc(engine, [tokens] * 2, 1), src_0=x, src_1=projected)
    mean = Desc((batch, 1, WIDTH), "f32")
    return run(dnn.ReductionDesc(engine, "mean", x.desc, mean), src=x).numpy(), fused.numpy()


def softmax(x):
    odds = np.exp(x - x.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def encode_in_numpy(table, matrix, ids):
    x = table[ids]
    projected = x @ matrix
    q, k = (t.reshape(*ids.shape, HEADS, -1).swapaxes(1, 2) for t in (projected, x))
    x = x + (softmax(0.01 * q @ k.mT) @ q).swapaxes(1, 2).reshape(x.shape)
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    fused = softmax(q @ q.mT / q.shape[-1] ** 0.5) @ q
    return np.concatenate([x, projected], 1).mean(1, keepdims=True), fused


def test_sentences_of_any_length_share_few_programs(rng):
    stream = dnn.Stream(dnn.Engine())
    values = (
        np.float32(rng.normal(size=(50, WIDTH))),
        np.float32(rng.normal(size=(1, WIDTH, WIDTH)) / 8),
    )
    constants = [Memory.from_numpy(stream.engine, array) for array in values]
    built = []
    for lengths in (range(9, 70), range(9, 70)):
        for length in lengths:
            ids = rng.integers(0, 50, (2 + length % 3, length))
            expected = encode_in_numpy(*map(np.float64, values), ids)
            for result, exact in zip(encode(stream, *constants, ids), expected, strict=True):
                np.testing.assert_allclose(result, exact, atol=2e-5)
        built.append(stream.engine.programs_built)
    assert built[0] == built[1] <= (25 if stream.engine.kind == "cpu" else 60)


@pytest.mark.parametrize(
    ("dims", "tag", "new"),
    [
        ((3, 5, 24), "abc", (15, 24)),
        ((15, 24), "ab", (3, 5, 24)),
        ((3, 5, 24), "abc", (3, 5, 2, 12)),
        ((3, 5, 2, 12), "abcd", (3, 5, 24)),
        ((3, 24, 5), "acb", (3, 2, 12, 5)),
        ((2, 5, 24), "abc", (2, 1, 5, 24)),
        ((2, 5, 24), "bac", (2, 5, 2, 12)),
        ((5, 2, 12), "abc", (15 * 8,)),
        ((5, 32, 2), "aBc8b", (5, 32, 2, 1)),
    ],
)
def test_runtime_dims_reshape_and_permute_as_known_ones_do(stream, rng, dims, tag, new):
    def hidden(extents):
        return tuple(RUNTIME if extent % 5 == 0 or extent == 3 else extent for extent in extents)

    order = tuple(reversed(range(len(new))))
    described = Desc(hidden(dims), "f32", tag).reshape(hidden(new)).permute(order)
    assert described.dims == hidden(new)[::-1]
    values = np.float32(rng.normal(size=dims))
    memory = Memory.from_numpy(stream.engine, values, Desc(dims, "f32", tag))
    view = memory.view(memory.desc.reshape(new).permute(order))
    result = Memory(stream.engine, Desc(new[::-1], "f32"))
    copy = dnn.ReorderDesc(stream.engine, described, Desc(described.dims, "f32")).create()
    copy.execute(stream, src=view, dst=result)
    np.testing.assert_array_equal(result.numpy(), values.reshape(new).T)


def test_a_reshape_keeps_the_strides_that_it_can_know():
    assert Desc((RUNTIME, RUNTIME, 24), "f32").reshape((RUNTIME, 2, 12)).strides == (24, 12, 1)
    gapped = Desc((4, 24), "f32", strides=(RUNTIME, 1))
    assert gapped.reshape((4, 2, 12)).strides == (RUNTIME, 12, 1)
    with pytest.raises(dnn.InvalidArguments, match="not known to be consecutive"):
        gapped.reshape((96,))


@pytest.mark.parametrize(
    ("axis", "tags", "types", "is_scaled"),
    [
        (1, ("abc", "abc", "abc"), ("s32", "s32", "s32"), False),
        (2, ("abc", "abc", "abc"), ("f16", "f16", "f16"), False),
        (0, ("acb", "abc", "cba"), ("s8", "bf16", "f32"), True),
        (1, ("abc", "aBc8b", "aBc8b"), ("u8", "u8", "u8"), False),
    ],
)
def test_concat_takes_runtime_dims_and_builds_nothing_later(
    stream, rng, axis, tags, types, is_scaled
):
    attr = Attr({"src_1": Quant()}, post_ops=[Eltwise("abs")]) if is_scaled else Attr()
    *srcs, dst = (Desc((RUNTIME,) * 3, *each) for each in zip(types, tags, strict=True))
    pd = dnn.ConcatDesc(stream.engine, srcs, axis, dst, attr)
    pd.create()
    built = stream.engine.programs_built
    for first, second, other in ((3, 10, 16), (16, 24, 8), (0, 16, 16), (13, 19, 1)):
        descs = {
            name: Desc(np.where(np.arange(3) == axis, extent, other), dtype, tag)
            for name, extent, dtype, tag in zip(
                ("src_0", "src_1", "dst"), (first, second, first + second), types, tags, strict=True
            )
        }
        values = random_arguments(rng, {**pd.args, **descs})
        if types[0] == "s32":
            values["src_0"] += 2**30  # f32 would round these.
        expected = np.concatenate(
            [values["src_0"], values["src_1"] * values.get("src_1_scales", 1)], axis
        )
        result = execute(pd, stream, values, descs)["dst"]
        np.testing.assert_allclose(
            result, np.abs(expected) if is_scaled else expected, 1e-6 * is_scaled
        )
        assert other % 8 or axis == 2 or stream.engine.programs_built == built


def test_a_runtime_concat_checks_each_calls_dims(stream):
    rows = Desc((RUNTIME, 8), "f32")
    concat = dnn.ConcatDesc(stream.engine, [rows, Desc((2, 8), "f32")], 0)
    assert concat.args["dst"] == rows and concat.src_views == (None, None)
    args = {"src_0": (3, 8), "src_1": (2, 8), "dst": (6, 8)}
    with pytest.raises(dnn.InvalidArguments, match=r"needs the dims \(5, 8\)"):
        concat.create().execute(
            stream, **{n: Memory(stream.engine, Desc(d, "f32")) for n, d in args.items()}
        )


@pytest.mark.parametrize(("dtype", "step"), [("f32", 1), ("f16", 8), ("u4", 3)])
def test_a_sliding_window_is_an_input(stream, rng, dtype, step):
    engine, signal = stream.engine, rng.integers(0, 16, 400)
    windows = np.lib.stride_tricks.sliding_window_view(signal, 32)[::step][:40]
    whole = Memory.from_numpy(engine, signal, Desc((400,), dtype))
    view = whole.view(Desc(windows.shape, dtype, strides=(step, 1)))
    np.testing.assert_array_equal(view.numpy().astype(int), windows)
    np.testing.assert_array_equal(dnn.reorder(stream, view, Desc((40, 32), "f32")).numpy(), windows)
    taps = rng.integers(-3, 4, (32, 24))
    weights = Memory.from_numpy(engine, taps, Desc(taps.shape, "s8" if dtype == "u4" else dtype))
    descs = view.desc, weights.desc, Desc((40, 24), "f32")
    for impl in dnn.MatmulDesc(engine, *descs).impls:
        dst = Memory.from_numpy(engine, np.full((40, 24), np.nan, np.float32))
        matmul = dnn.MatmulDesc(engine, *descs, impl=impl).create()
        matmul.execute(stream, src=view, weights=weights, dst=dst)
        np.testing.assert_array_equal(dst.numpy(), windows @ taps, impl)


def test_equal_descriptors_with_other_blocks_keep_their_own_strides(stream, rng):
    square, values = Desc((32, 32), "f32"), np.float32(rng.integers(-9, 9, (2, 32, 32)))
    for tag, impl in (("Ba32b", "ref"), ("ab", "tiled"), ("Ab32a", "gemv"), ("ba", "dot")):
        pd = dnn.MatmulDesc(stream.engine, square, Desc((32, 32), "f32", tag), square, impl=impl)
        result = execute(pd, stream, {"src": values[0], "weights": values[1]})["dst"]
        np.testing.assert_array_equal(result, values[0] @ values[1])


def test_overlapping_strides_are_never_written_with_different_values(stream):
    window = Desc((2, 3), "f32", strides=(2, 1))
    with pytest.raises(dnn.InvalidArguments, match=r"dst has strides \(2, 1\), which overlap"):
        dnn.ReorderDesc(stream.engine, Desc((2, 3), "f32"), window)
    memory = Memory.from_numpy(stream.engine, [[0, 1, 2], [2, 3, 4]], window)
    with pytest.raises(dnn.InvalidArguments, match="elements that overlap"):
        memory.write(stream, [[5, 6, 7], [8, 9, 9]])
    assert memory.view(Desc((5,), "f32")).numpy().tolist() == [0, 1, 2, 3, 4]
