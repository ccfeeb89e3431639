"""Top-k and argmax, against a stable sort."""

import harness
import numpy as np
import pytest

import dnnpy as dnn
from dnnpy import RUNTIME, MemoryDesc


def check(pd, stream, x, descs=None):
    results = harness.execute(pd, stream, {"src": x}, descs)
    order = np.lexsort((-np.where(np.isnan(x), 0, x), ~np.isnan(x)))
    order = order[..., : results["indices"].shape[-1]]
    np.testing.assert_array_equal(results["indices"], order)
    if "values" in results:
        np.testing.assert_array_equal(results["values"], np.take_along_axis(x, order, -1))


@pytest.mark.parametrize("impl", ["group", "ref"])
@pytest.mark.parametrize(
    ("dims", "dtype", "tag", "k"),
    [
        ((2, 128256), "f32", None, 1),
        ((3, 20001), "bf16", None, 50),
        ((7, 43, 64), "f16", None, 8),
        ((300, 5), "s8", "ba", 5),
        ((3001,), "s32", None, 4),
    ],
)
def test_random_rows(engine, stream, rng, dims, dtype, tag, k, impl):
    src, chosen = MemoryDesc(dims, dtype, tag), (*dims[:-1], k)
    pd = dnn.TopKDesc(engine, src, MemoryDesc(chosen, "s32"), MemoryDesc(chosen, dtype), impl=impl)
    x = harness.random_values(rng, "src", src)
    check(pd, stream, x + (2**31 - 256) * (dtype == "s32"))  # f32 could not tell those apart.


@pytest.mark.parametrize("impl", ["group", "ref"])
def test_ties_and_special_values_at_any_size(engine, stream, rng, impl):
    descs = (MemoryDesc((RUNTIME, RUNTIME), dtype) for dtype in ("f32", "s32"))
    pd = dnn.TopKDesc(engine, *descs, impl=impl)
    for columns, k in [(1, 1), (37, 37), (8193, 1), (8193, 12), (5, 0)]:
        pools = [[-np.inf], [0.0, -0.0, -1], [np.nan, -np.nan, np.inf, *range(20)], [-1e-30, -2]]
        x = np.float32([*(rng.choice(pool, columns) for pool in pools), np.arange(columns)])
        actual = {"src": MemoryDesc(x.shape, "f32"), "indices": MemoryDesc((5, k), "s32")}
        check(pd, stream, x, actual)


@pytest.mark.parametrize(
    ("descs", "message"),
    [
        ([((2, 4), "f32"), ((2, 5), "s32")], "asks for 5 of a row's 4"),
        ([((2, 4), "f32"), ((2, 1), "f32")], "must be s32"),
        ([((2, 4), "f32"), ((2,), "s32")], "only that may differ"),
        ([((2, 4), "f32"), ((2, 1), "s32"), ((2, 1), "f16")], "values is .* must be f32"),
        ([((2, 4), "f64"), ((2, 1), "s32")], "8 to 32 bits"),
    ],
)
def test_bad_descriptors(engine, descs, message):
    with pytest.raises(dnn.Error, match=message):
        dnn.TopKDesc(engine, *(MemoryDesc(*each) for each in descs))
