"""Random attention problems, and their results in float64."""

import math

import numpy as np
from harness import assert_within, dequantized, execute, random_arguments

import dnnpy as dnn
from dnnpy import RUNTIME
from dnnpy import MemoryDesc as Desc

TENSORS = ("query", "key", "value", "dst")


def problem(
    queries, keys, heads=(4, 2), size=16, types="f32", tag=None, *, batch=2, value_size=None,
    page=None, ragged=False, lengths=False, mask=None, sinks=False, lse=False, **options,
):  # fmt: skip
    """AttentionDesc's arguments. `types` is query's, or query's:cache's. `mask` is (axes, type)."""
    own, cache = (types.split(":") * 2)[:2]
    outer = (1 if ragged else batch, heads[0], queries)
    pages = -(-keys // page) if page else 0
    slots = (batch * pages + 1, heads[1], page) if page else (batch, heads[1], keys)
    found = {
        "query": Desc((*outer, size), own, tag),
        "key": Desc((*slots, size), cache, tag),
        "value": Desc((*slots, value_size or size), cache, tag),
        "dst": Desc((*outer, value_size or size), own, tag),
        "block_table": page and Desc((batch, pages), "s32"),
        "query_offsets": ragged and Desc((batch + 1,), "s32"),
        "kv_lengths": lengths and Desc((batch,), "s32"),
        "sinks": sinks and Desc(heads[:1], "f32"),
        "lse": lse and Desc(outer, "f32"),
    }
    if mask:
        full = zip("bhqk", (batch, heads[0], queries, pages * page if page else keys), strict=True)
        found["mask"] = Desc([dim if axis in mask[0] else 1 for axis, dim in full], mask[1])
    return {name: desc for name, desc in found.items() if desc} | options


def cache_scales(mask, groups=None, **others):
    return dnn.Attr(scales=dict.fromkeys(("key", "value"), dnn.Quant(mask, groups)), **others)


def with_runtime_extents(arguments):
    """Every batch, sequence and page count becomes RUNTIME."""
    hidden = dict.fromkeys((*TENSORS, "lse"), (0, 2)) | {"mask": (0, 2, 3), "block_table": (0, 1)}
    hidden |= {"kv_lengths": (0,), "query_offsets": (0,)}
    found = dict(arguments)
    for name in hidden.keys() & arguments.keys():
        desc = arguments[name]
        dims = [RUNTIME if axis in hidden[name] else dim for axis, dim in enumerate(desc.dims)]
        found[name] = Desc(dims, desc.dtype)
    return found


def capacity(values):
    return values["key"].shape[2] * (values.get("block_table", np.ones((1, 1))).shape[1])


def random_inputs(rng, descs):
    values = random_arguments(rng, descs)
    batch, keys = descs.get("block_table", descs["key"]).dims[0], capacity(values)
    if descs["key"].dtype.is_integer:  # So that more than one key has weight.
        values["query"] = values["query"] / 8
        values["query"] = values["query"].astype(descs["query"].dtype.numpy).astype(np.float64)
    if "block_table" in descs:
        shape = descs["block_table"].dims
        pages = rng.permutation(descs["key"].dims[0])
        values["block_table"] = pages[: math.prod(shape)].reshape(shape)
    if "kv_lengths" in descs:
        values["kv_lengths"] = rng.permutation([keys, *rng.integers(0, keys + 1, batch - 1)])
    if "query_offsets" in descs:
        total = descs["query"].dims[2]
        values["query_offsets"] = np.sort([0, *rng.integers(0, total + 1, batch - 1), total])
    if "mask" in descs:
        keep = rng.random(descs["mask"].dims) < 0.7
        is_boolean = descs["mask"].dtype == "u8"
        values["mask"] = keep * 1.0 if is_boolean else np.where(keep, values["mask"], -np.inf)
    return values


def sequences(values, arguments):
    """For each: its rows of query, the (page, slot) of each key, and which keys each row sees."""
    page_size = values["key"].shape[2]
    for b in range(len(values.get("block_table", values["key"]))):
        rows = (b, slice(None), slice(None))
        if "query_offsets" in values:
            rows = (0, slice(None), slice(*values["query_offsets"][b : b + 2]))
        length = int(values["kv_lengths"][b]) if "kv_lengths" in values else capacity(values)
        j, count = np.arange(length), values["query"][rows].shape[1]
        slots = (np.full(length, b), j)
        if "block_table" in values:
            slots = (values["block_table"][b, j // page_size], j % page_size)
        causal = arguments.get("causal")
        position = np.arange(count)[:, None] + (0 if causal == "top_left" else length - count)
        visible = (j <= position) | (not causal)
        if arguments.get("window"):
            visible &= position - j < arguments["window"]
        yield b, rows, slots, visible


def poison_unused_slots(values, descs, arguments):
    unused = np.ones(values["key"].shape[:3], bool)
    for _, _, (pages, slots), visible in sequences(values, arguments):
        seen = visible.any(axis=0)
        unused[pages[seen], :, slots[seen]] = False
    for name in ("key", "value", "key_scales", "value_scales"):
        is_per_slot = name in values and values[name].shape[:3] == unused.shape
        if is_per_slot and not descs[name].dtype.is_integer:
            values[name][unused] = np.nan


def attention(values, arguments, operand_bits=None):
    """dst and lse, each with what f32 may lose, and operands rounded to `operand_bits`."""
    attr = arguments.get("attr") or dnn.Attr()
    query, key, value = (dequantized(values, attr, name) for name in TENSORS[:3])
    heads, size = query.shape[1], query.shape[3]
    scale = arguments.get("scale", size**-0.5)
    dst, error = np.full((2, *query.shape[:3], value.shape[3]), np.nan)
    lse, lse_error = np.full((2, *query.shape[:3]), np.nan)
    rounding = 2.0**-operand_bits if operand_bits else 0
    for b, rows, (pages, slots), visible in sequences(values, arguments):
        q = query[rows]
        k, v = (
            np.where(visible.any(axis=0)[:, None, None], each[pages, :, slots], 0)
            .transpose(1, 0, 2)
            .repeat(heads // key.shape[1], axis=0)
            for each in (key, value)
        )
        k = k.transpose(0, 2, 1)
        scores = scale * q @ k
        slip = abs(scale) * (abs(q) @ abs(k)) * 2.0**-23 * (4 + math.sqrt(size)) + 2.0**-20
        if "key" in attr.scales:
            slip += abs(scale) * np.sqrt(q**2 @ k**2) * 3 * rounding
        if cap := arguments.get("softcap"):
            scores = cap * np.tanh(scores / cap)
        if "mask" in values:
            full = (len(values.get("block_table", key)), heads, query.shape[2], capacity(values))
            mask = np.broadcast_to(values["mask"], full)[b, :, rows[2], : len(slots)]
            is_boolean = arguments["mask"].dtype == "u8"
            scores = scores + (np.where(mask != 0, 0, -np.inf) if is_boolean else mask)
        scores = np.where(visible, scores, -np.inf)
        sinks = values.get("sinks", np.full(heads, -np.inf))[:, None]
        largest = np.maximum(scores.max(axis=-1, initial=-np.inf), sinks)
        shift = np.where(np.isinf(largest), 0, largest)
        weights = np.exp(scores - shift[..., None])
        total = weights.sum(axis=-1) + np.exp(sinks - shift)
        weights /= np.where(total == 0, 1, total)[..., None]
        dst[rows] = weights @ v
        with np.errstate(divide="ignore"):
            lse[rows] = shift + np.log(total)
        sums = 2.0**-23 * (4 + math.sqrt(len(slots)))
        lse_error[rows] = (weights * slip).sum(axis=-1) + sums
        error[rows] = (weights * (slip + lse_error[rows][..., None] + 2 * rounding)) @ abs(v)
    return {"dst": (dst, error), "lse": (lse, lse_error)}


def check_results(pd, results, values, arguments):
    """Matrix instructions take the weights, and a dequantized cache, in query's type."""
    on_tensor_cores = any(word in impl for impl in pd.impls for word in ("nvidia", "xmx", "bf16"))
    bits = {"f16": 11, "bf16": 8}[pd.args["query"].dtype] if on_tensor_cores else None
    expected = attention(values, arguments, bits)
    for name, result in results.items():
        attr = pd.attr if name == "dst" else dnn.Attr()
        assert_within(result, *expected[name], values, attr, pd.args[name].dtype)


def check_attention(pd, stream, rng, arguments, misalign=0):
    """`arguments` has the real extents, where `pd` may have RUNTIME ones."""
    descs = dict(dnn.AttentionDesc(pd.engine, **arguments).args)
    values = random_inputs(rng, descs)
    poison_unused_slots(values, descs, arguments)
    check_results(pd, execute(pd, stream, values, descs, misalign), values, arguments)


def every_kernel(engine, arguments):
    for impl in dnn.AttentionDesc(engine, **arguments).impls:
        yield dnn.AttentionDesc(engine, **arguments, impl=impl)


def check_every_kernel(stream, rng, arguments):
    for pd in every_kernel(stream.engine, arguments):
        try:
            assert pd.create().impl == pd.impl
            check_attention(pd, stream, rng, arguments)
        except AssertionError as error:
            error.add_note(f"kernel: {pd.impl}")
            raise


ALL_OPTIONS = {"ragged": True, "lengths": True, "sinks": True, "lse": True, "softcap": 5.0}
CASES = {
    "prefill": problem(150, 150, (4, 2), 128, "bf16", "acbd", batch=1, causal=True),
    "decode": problem(1, 1100, (8, 2), 128, "bf16", page=16, lengths=True, causal=True, lse=True),
    "everything": problem(
        45, 600, (6, 2), 80, "f16:s8", batch=3, page=24, causal=True, window=530, scale=-0.1,
        mask=("bqk", "f16"), attr=cache_scales(0b111), **ALL_OPTIONS,
    ),
    "fp8 decode": problem(
        2, 300, (7, 1), 64, "bf16:f8_e4m3", "acbd", lengths=True, mask=("hk", "u8"),
        attr=cache_scales(0b10),
    ),
    "odd sizes": problem(
        37, 21, (3, 3), 13, "f32", "abdc", value_size=22, causal="top_left", window=9, lse=True
    ),
}  # fmt: skip
