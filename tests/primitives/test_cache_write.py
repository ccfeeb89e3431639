"""The write into a KV cache, against a loop over the tokens in float64."""

import itertools

import harness
import ml_dtypes
import numpy as np
import pytest

import dnnpy as dnn
from dnnpy import RUNTIME, Attr, MemoryDesc, Quant

PER_TOKEN = Quant(axes=[0, 1, 2])
# Tokens before their sequence's start, on bad pages, past the table, and of no sequence.
RAGGED = {
    "query_offsets": [0, 3, 3, 9, 12, 14],
    "kv_lengths": [2, 7, 10, 13, 2**31 - 1],
    "block_table": [[4, 0, 0], [0, 0, 0], [0, 1, -1], [0, 0, 2], [0, 0, 0]],
}
BATCHED = {"kv_lengths": [6, 3, -(2**31)], "block_table": [[3, 1], [5, 0], [0, 0]]}
CONTIGUOUS = {"kv_lengths": [3, 5, 4, 1, 0]}


def problem(indices, cache="f16", size=32, pairs=16, attr=None, **settings):
    batch, tokens = (1, 15) if "query_offsets" in indices else (len(indices["kv_lengths"]), 3)
    descs = {name: MemoryDesc(np.shape(array), "s32") for name, array in indices.items()}
    for name, width in (("key", size), ("value", 16)):
        descs[name] = MemoryDesc((batch, 2, tokens, width), "f16", "acbd")
        descs[f"{name}_cache"] = MemoryDesc((5, 2, 4, width), cache)
    if pairs:
        descs["query"] = MemoryDesc((batch, 3, tokens, size), "f32")
        descs["cos"] = descs["sin"] = MemoryDesc((13, pairs), "f32")
    return indices, descs | settings | {"attr": attr}


def placed_tokens(values):
    """Yields (batch, row, position, page), with page None for a token that has no place."""
    batch, _, tokens, _ = values["key"].shape
    spans = [(b, 0, tokens) for b in range(batch)]
    if "query_offsets" in values:
        spans = [(0, *span) for span in itertools.pairwise(values["query_offsets"])]
    for sequence, (b, start, end) in enumerate(spans):
        pages = values["block_table"][sequence] if "block_table" in values else [sequence]
        for row in range(start, end):
            if (position := values["kv_lengths"][sequence] - end + row) >= 0:
                page = pages[position // 4] if position // 4 < len(pages) else -1
                yield b, row, position, page if 0 <= page < 5 else None


def turned(x, values, position, interleaved):
    if "cos" not in values:
        return x
    x, (count, pairs) = x.copy(), values["cos"].shape
    real = np.arange(pairs) * (1 + interleaved)
    imaginary = real + (1 if interleaved else pairs)
    turn = values["cos"][position] + 1j * values["sin"][position] if position < count else np.nan
    z = (x[:, real] + 1j * x[:, imaginary]) * turn
    x[:, real], x[:, imaginary] = z.real, z.imag
    return x


def check(pd, stream, rng, indices, interleaved=False, descs=None):
    descs = {**pd.args, **(descs or {})}
    before = harness.random_arguments(rng, descs) | indices
    before["value"] = harness.rounded(before["value"] * 100, "f16")  # Some will saturate.
    guarded = {name: harness.Guarded(pd.engine, descs[name], before[name]) for name in descs}
    pd.create().execute(stream, **{name: each.memory for name, each in guarded.items()})
    after = {name: each.memory.numpy().astype(np.float64) for name, each in guarded.items()}
    exact = {name: before[name].copy() for name in pd.outputs}
    error = {name: np.zeros_like(array) for name, array in exact.items()}
    for b, row, position, page in placed_tokens(before):
        if "query" in exact:
            query = before["query"][b, :, row]
            exact["query"][b, :, row] = turned(query, before, position, interleaved)
            error["query"][b, :, row] = 2e-6
        for name in ("key", "value") if page is not None else ():
            x, dtype = before[name][b, :, row], descs[f"{name}_cache"].dtype
            x = turned(x, before, position, interleaved) if name == "key" else x
            at, scale = (page, slice(None), position % 4), 1
            largest = 127 if dtype == "s8" else float(ml_dtypes.finfo(dtype.numpy).max)
            if f"{name}_scales" in exact:
                exact[f"{name}_scales"][at] = np.abs(x).max(axis=1, keepdims=True) / largest
            if f"{name}_scales" in after:
                scale = np.broadcast_to(after[f"{name}_scales"], (5, 2, 4, 1))[at]
            limit = largest if dtype.startswith("f8") else np.inf
            exact[f"{name}_cache"][at] = np.clip(x / scale, -limit, limit)
            error[f"{name}_cache"][at] = 2e-6 / np.abs(scale)
    for name in pd.outputs:
        guarded[name].check_surroundings(guarded[name].memory.numpy())
        harness.assert_within(after[name], exact[name], error[name], {}, Attr(), descs[name].dtype)


CASES = {
    "ragged": problem(RAGGED),
    "partial interleaved rope": problem(BATCHED, "bf16", 40, 8, interleaved=True),
    "contiguous, no rope": problem(CONTIGUOUS, "f32", pairs=0),
    "odd sizes": problem(RAGGED, size=13, pairs=5),
    "s8": problem(RAGGED, "s8", attr=Attr(scales={"key": PER_TOKEN, "value": Quant(axes=[1])})),
    "fp8": problem(BATCHED, "f8_e4m3", attr=Attr(scales={"key": Quant(), "value": Quant()})),
    "fp8 per token": problem(
        CONTIGUOUS, "f8_e5m2", attr=Attr(scales={"value": Quant(axes=[0, 1, 2], dtype="bf16")})
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_every_kernel(engine, stream, rng, name):
    indices, settings = CASES[name]
    impls = dnn.CacheWriteDesc(engine, **settings).impls
    assert len(impls) == 1 + (name != "odd sizes")
    for impl in impls:
        pd = dnn.CacheWriteDesc(engine, **settings, impl=impl)
        check(pd, stream, rng, indices, "interleaved" in settings)


def test_counts_given_at_the_call(engine, stream, rng):
    indices, settings = CASES["s8"]
    actual = {name: desc for name, desc in settings.items() if name != "attr"}
    open_ended = {}
    for name, desc in actual.items():
        free = (2,) if name in ("query", "key", "value") else (0,)
        dims = [RUNTIME if axis in free else dim for axis, dim in enumerate(desc.dims)]
        open_ended[name] = MemoryDesc(dims, desc.dtype, desc.tag)
    pd = dnn.CacheWriteDesc(engine, **open_ended, attr=settings["attr"])
    check(pd, stream, rng, indices, descs=actual | {"key_scales": MemoryDesc((5, 2, 4, 1), "f32")})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kv_lengths": MemoryDesc((5,), "f32")}, "kv_lengths is .* must be s32"),
        ({"query_offsets": MemoryDesc((5,), "s32")}, r"query_offsets must have dims \(6,\)"),
        ({"query_offsets": None}, r"key must have dims \(5, 2, 15, 32\)"),
        ({"value_cache": MemoryDesc((5, 4, 2, 16), "f16")}, "value_cache must have dims"),
        ({"key": MemoryDesc((15, 2, 32), "f16")}, r"must be \[B, H, S, D\]"),
        ({"key_cache": MemoryDesc((5, 2, 4, 32), "u4")}, "key_cache is u4"),
        ({"sin": None}, "needs cos and sin"),
        ({"attr": Attr(scales={"key": PER_TOKEN})}, "an 8-bit cache"),
        ({"attr": Attr(scales={"query": Quant()})}, "takes scales for key, value"),
        ({"attr": Attr(zero_points={"key": Quant()})}, "no zero points"),
    ],
)
def test_bad_descriptors(engine, change, message):
    with pytest.raises(dnn.Error, match=message):
        dnn.CacheWriteDesc(engine, **CASES["ragged"][1] | change)
