"""Gather and scatter, against numpy's indexing."""

import harness
import numpy as np
import pytest

import dnnpy as dnn
from dnnpy import RUNTIME, MemoryDesc

INDICES = np.array([9, 0, -1, 3, 11, 10, 2**31 - 1, 4, 1, 7])
EXISTS = (INDICES >= 0) & (INDICES < 11)
each_impl = pytest.mark.parametrize("impl", ["vector", "ref"])
each_shape = pytest.mark.parametrize(
    ("dims", "axis", "dtype", "tag"),
    [((11, 2, 19), 0, "f16", None), ((2, 11, 16), 1, "f32", "aBc8b"), ((3, 11), -1, "u8", "ba")],
)


def whole_and_picked(dims, axis, dtype, tag):
    picked = list(dims)
    picked[axis] = len(INDICES)
    return MemoryDesc(dims, dtype, tag), MemoryDesc(picked, dtype)


@each_impl
@each_shape
def test_gather(engine, stream, rng, impl, dims, axis, dtype, tag):
    src, dst = whole_and_picked(dims, axis, dtype, tag)
    pd = dnn.GatherDesc(engine, src, MemoryDesc(INDICES.shape, "s32"), dst, axis, impl=impl)
    values = {"src": harness.random_values(rng, "src", src), "indices": INDICES}
    result = harness.execute(pd, stream, values)["dst"].swapaxes(0, axis)
    np.testing.assert_array_equal(result[EXISTS], values["src"].swapaxes(0, axis)[INDICES[EXISTS]])
    np.testing.assert_array_equal(result[~EXISTS], 0)


@each_impl
@each_shape
def test_scatter_keeps_the_rest_of_dst(engine, stream, rng, impl, dims, axis, dtype, tag):
    dst, src = whole_and_picked(dims, axis, dtype, tag)
    pd = dnn.ScatterDesc(engine, src, MemoryDesc(INDICES.shape, "s32"), dst, axis, impl=impl)
    values = harness.random_arguments(rng, pd.args) | {"indices": INDICES}
    args = {name: harness.Guarded(engine, desc, values[name]) for name, desc in pd.args.items()}
    pd.create().execute(stream, **{name: each.memory for name, each in args.items()})
    values["dst"].swapaxes(0, axis)[INDICES[EXISTS]] = values["src"].swapaxes(0, axis)[EXISTS]
    np.testing.assert_array_equal(args["dst"].memory.numpy(), values["dst"])
    args["dst"].check_surroundings(values["dst"])


def test_bits_move_unchanged_for_any_count_of_indices(engine, stream, rng):
    table = rng.integers(-(2**31), 2**31, (6, 8), np.int32)
    src, rows = dnn.Memory.from_numpy(engine, table), MemoryDesc((RUNTIME, 8), "s32")
    gather = dnn.GatherDesc(engine, src.desc, MemoryDesc((RUNTIME,), "s32"), rows).create()

    def gathered(picks, count):
        dst = dnn.Memory(engine, MemoryDesc((count, 8), "s32"))
        indices = dnn.Memory.from_numpy(engine, np.array(picks, np.int32))
        gather.execute(stream, src=src, indices=indices, dst=dst)
        return dst.numpy()

    built = engine.programs_built
    for picks in ([5], [2, 2, 0], []):
        np.testing.assert_array_equal(gathered(picks, len(picks)), table[picks])
    assert engine.programs_built == built
    with pytest.raises(dnn.InvalidArguments, match="dst has 3 entries, but indices has 2"):
        gathered([0, 1], 3)


@each_impl
@pytest.mark.parametrize(
    ("shape", "axis", "tag"), [((2, 5), 0, None), ((2, 5), -1, "cba"), ((), 0, None)]
)
def test_gather_by_s64_indices_of_any_rank(engine, stream, rng, impl, shape, axis, tag):
    table, picks = rng.normal(size=(11, 19)).astype("f4"), rng.integers(0, 11, shape)
    expected = table.take(picks, axis)
    if shape:  # Its low half is a good index.
        picks[1, 2], np.moveaxis(expected, 0, -1 if axis else 0)[1, 2] = 2**32 + 3, 0
    descs = (table.shape, "f32"), (shape, "s64"), (expected.shape, "f32", tag)
    pd = dnn.GatherDesc(engine, *(MemoryDesc(*each) for each in descs), axis, impl=impl)
    result = harness.execute(pd, stream, {"src": table, "indices": picks})["dst"]
    np.testing.assert_array_equal(result, expected)


def test_one_program_embeds_any_batch_of_sentences(engine, stream, rng):
    table = rng.normal(size=(11, 8)).astype("f4")
    tokens, dst = MemoryDesc((RUNTIME, RUNTIME), "s64"), MemoryDesc((RUNTIME, RUNTIME, 8), "f32")
    pd = dnn.GatherDesc(engine, MemoryDesc(table.shape, "f32"), tokens, dst)
    pd.create()
    built = engine.programs_built
    for shape in [(1, 1), (1, 5), (3, 1), (3, 7)]:
        picks = rng.integers(0, 11, shape)
        descs = {"indices": MemoryDesc(shape, "s64"), "dst": MemoryDesc((*shape, 8), "f32")}
        result = harness.execute(pd, stream, {"src": table, "indices": picks}, descs)["dst"]
        np.testing.assert_array_equal(result, table[picks])
    assert engine.programs_built == built


def test_scattering_nothing_keeps_dst(engine, stream):
    args = {"src": np.ones(0, "f4"), "indices": np.ones(0, "i4"), "dst": np.ones(3, "f4")}
    args = {name: dnn.Memory.from_numpy(engine, array) for name, array in args.items()}
    dnn.ScatterDesc(engine, *(each.desc for each in args.values())).create().execute(stream, **args)
    assert args["dst"].numpy().tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": MemoryDesc((3,), "u8")}, "must be s32 or s64"),
        ({"indices": MemoryDesc((1, 3), "s32")}, r"src has the dims of indices, \(1, 3\)"),
        ({"indices": MemoryDesc((4,), "s32")}, "axis 0 of src has 3 entries, but indices has 4"),
        ({"dst": MemoryDesc((9, 4), "f16")}, "src is f32 and dst f16"),
        ({"dst": MemoryDesc((9, 5), "f32")}, "only axis 0 may differ"),
        ({"dst": MemoryDesc((9,), "f32")}, "only axis 0 may differ"),
        ({"axis": 2}, "axis=2 is not an axis"),
        ({"src": MemoryDesc((3, 4), "u4"), "dst": MemoryDesc((9, 4), "u4")}, "whole bytes"),
    ],
)
def test_bad_descriptors(engine, change, message):
    src, dst = MemoryDesc((3, 4), "f32"), MemoryDesc((9, 4), "f32")
    with pytest.raises(dnn.Error, match=message):
        dnn.ScatterDesc(
            engine, **{"src": src, "indices": MemoryDesc((3,), "s32"), "dst": dst} | change
        )
