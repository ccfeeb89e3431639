"""Ragged problems for Oclgrind, on every kernel. Each buffer is exactly as large as its tensor."""

import os
from functools import partial
from pathlib import Path

import attrs
import numpy as np
from attention_harness import ALL_OPTIONS, cache_scales, problem
from harness import random_arguments

import dnnpy as dnn
from dnnpy import Attr, Quant
from dnnpy import MemoryDesc as Desc
from dnnpy._codegen import source
from dnnpy.post_ops import Binary, Eltwise, Glu, Sum

# A scratchpad of the caller's is no larger than the kernel asked for.
attr = partial(Attr, scratchpad="user")
INDICES = [2, 3, 0, -1, 2**31 - 1]  # into three rows
PAGING = {
    "kv_lengths": [2, 5, 3],
    "query_offsets": [0, 3, 5, 2**31 - 1],
    "block_table": [[2, 1], [-1, 0], [3, 2**31 - 1]],
}


def matmul(m, k, n, types, tags="ab:ab:ab", batch=(), **options):
    dims = (*batch, m, k), (*(1 for _ in batch), k, n), (*batch, m, n)
    descs = map(Desc, dims, types.split(":"), tags.split(":"))
    named = dict(zip(("src", "weights", "dst"), descs, strict=True))
    return partial(dnn.MatmulDesc, **named | {"attr": attr()} | options)


def grouped(group, zero_points):
    return {
        "scales": {"weights": Quant(0b11, (group, 1), "f16")},
        "zero_points": {"weights": Quant(0b11, (group, 1), zero_points)},
    }


def concat(axis, *sources, dst=None):
    return partial(dnn.ConcatDesc, srcs=[Desc(*each) for each in sources], axis=axis, dst=dst)


def reorder(dims, src, dst):
    return partial(dnn.ReorderDesc, src=Desc(dims, *src), dst=Desc(dims, *dst))


def cache_write(**ragged):
    new = Desc((1, 2, 7, 24) if ragged else (3, 2, 3, 24), "f16")
    cache, table = Desc((3, 2, 2, 24), "s8"), Desc((5, 8), "f32")
    scales = Attr(scales={"key": Quant(axes=[0, 1, 2]), "value": Quant()})
    tensors = dict(key=new, value=new, query=new, key_cache=cache, value_cache=cache, **ragged)
    paging = {"kv_lengths": Desc((3,), "s32"), "block_table": Desc((3, 2), "s32")}
    return partial(dnn.CacheWriteDesc, **tensors, **paging, cos=table, sin=table, attr=scales)


def gemms():
    fused = attr(post_ops=[Sum(), Eltwise("relu"), Binary("mul", Desc((9, 1), "f16"))])
    yield matmul(9, 19, 21, "f32:f32:f32", bias=Desc((1, 21), "f32"), attr=fused)
    yield matmul(3, 21, 11, "f16:f16:f16", "acb:acb:acb", batch=(2,))
    yield matmul(2, 72, 19, "f16:u4:f16", "ab:any:ab", attr=attr(**grouped(32, "u4")))
    yield matmul(3, 35, 7, "bf16:s4:f32", attr=attr(**grouped(16, "s8")))
    yield matmul(5, 27, 17, "u8:s8:s32", "ab:any:aB8b")
    yield matmul(1, 531, 3, "f32:f32:f32")
    image, filters = Desc((1, 16, 2, 3), "f16", "any"), Desc((16, 16, 2, 1), "f16", "any")
    sides = {"src": image, "dst": image, "padding": ((1, 0), 0)}
    yield partial(dnn.ConvolutionDesc, **sides, weights=filters)
    yield partial(dnn.ConvolutionDesc, **sides, weights=Desc((16, 1, 1, 2, 1), "f16", "any"))
    experts = {
        "weights": Desc((len(INDICES), 9, 11), "f16"),
        "bias": Desc((len(INDICES), 11), "f32"),
    }
    ends = {"src": Desc((3, 9), "f16"), "dst": Desc((3, 11), "f16")}
    yield partial(dnn.GroupedMatmulDesc, **experts, **ends)


def images():
    for tag in ("abcd", "acdb"):
        src, dst = Desc((1, 10, 3, 19), "f16", tag), Desc((1, 10, 2, 10), "f16", tag)
        yield partial(dnn.PoolingDesc, alg="max", src=src, dst=dst, kernel=3, strides=2, padding=1)
        yield partial(dnn.ResamplingDesc, alg="linear", src=src, dst=dst)
        channels = Desc((10,), "f32")
        yield partial(dnn.GroupNormDesc, src=dst, weights=channels, groups=2, attr=attr())
    for src, dst in (((2, 3, 11), (1, 3, 1)), ((4099, 3), (1, 3))):  # The second is split.
        tensors = {"src": Desc(src, "f16"), "dst": Desc(dst, "f32")}
        yield partial(dnn.ReductionDesc, alg="sum", **tensors, attr=attr())


def others():
    yield from images()
    yield reorder((5, 19), ("f32", "ab"), ("f16", "ba"))
    yield reorder((5, 19), ("f32", "ab"), ("bf16", "ab"))
    yield reorder((11, 7), ("s4", "ab"), ("s4", "BA4b8a"))
    found = {"dst": Quant(0b11, (1, 24), mode="dynamic")}
    yield partial(reorder((3, 37), ("f16", "ab"), ("u8", "ab")), attr=attr(found, found))
    yield concat(1, ((3, 5), "f16"), ((3, 1), "f16"), ((3, 19), "f16"))
    yield concat(1, ((2, 5, 3), "f32", "aBc8b"), ((2, 13, 3), "f32", "aBc8b"))
    yield concat(1, ((2, 5, 7), "u8", "acb"), ((2, 3, 7), "u8", "abc"))
    yield concat(1, ((dnn.RUNTIME, 5), "f16"), ((dnn.RUNTIME, 19), "f16"))
    rows, table = Desc((3, 37), "f16"), Desc((5, 16), "f32")
    yield partial(dnn.EltwiseDesc, alg="tanh", src=rows)
    yield partial(dnn.BinaryDesc, alg="add", src_0=rows, src_1=Desc((1, 37), "f32"), dst=rows)
    yield partial(dnn.SoftmaxDesc, src=rows, causal=True)
    yield partial(dnn.SoftmaxDesc, src=rows, causal=True, log=True, inf_as_zero=True)
    yield partial(dnn.RmsNormDesc, src=rows, weights=Desc((37,), "f16"))
    yield partial(dnn.LayerNormDesc, src=rows, weights=Desc((37,), "f16"), bias=Desc((37,), "f16"))
    yield partial(dnn.RopeDesc, src=Desc((3, 40), "f16"), cos=table, sin=table)
    indices, picked = Desc((len(INDICES),), "s32"), Desc((len(INDICES), 37), "f16")
    yield partial(dnn.GatherDesc, src=rows, indices=indices, dst=picked)
    yield partial(dnn.ScatterDesc, src=picked, indices=indices, dst=rows)
    yield partial(dnn.RopeDesc, src=Desc((5, 40), "f16"), cos=table, sin=table, positions=indices)
    column, offsets = Desc((len(INDICES), 1), "s32"), Desc((3,), "s32")
    yield partial(dnn.SortByExpertDesc, src=picked, indices=column, dst=picked, offsets=offsets)
    shares = Desc(column.dims, "f32")
    yield partial(dnn.CombineExpertsDesc, src=rows, positions=column, weights=shares, dst=picked)
    gate = attr(post_ops=[Glu("swish", 1)])
    yield matmul(3, 5, 22, "f32:f32:f32", dst=Desc((3, 11), "f32"), attr=gate, impl="ref")
    yield partial(dnn.TopKDesc, src=picked, indices=Desc((5, 3), "s32"), values=Desc((5, 3), "f16"))
    yield partial(dnn.TopKDesc, src=Desc((1, 8203), "f32"), indices=Desc((1, 2), "s32"))
    yield cache_write()
    yield cache_write(query_offsets=Desc((4,), "s32"))
    yield partial(
        dnn.FullyConnectedBackwardWeightsDesc,
        src=Desc((7, 5), "f32"),
        diff_weights=Desc((3, 5), "f32"),
        diff_dst=Desc((7, 3), "f32"),
        diff_bias=Desc((3,), "f32"),
        impl="ref",
    )


def attentions():
    """Each splits its keys on some kernel."""
    paged = problem(
        3, 70, (2, 1), 8, "f16:s8", page=24, causal=True, mask=("qk", "u8"), **ALL_OPTIONS,
        attr=cache_scales(0b111, scratchpad="user"),
    )  # fmt: skip
    yield partial(dnn.AttentionDesc, **paged | {"window": 60})
    yield partial(dnn.AttentionDesc, **problem(1, 515, (1, 1), 8, batch=1, attr=attr()))
    yield partial(dnn.AttentionDesc, **problem(3, 5, (1, 1), 13, batch=1, value_size=3))


def emulated():
    """For the kernels that only `impl=` asks for here."""
    for impl in ("amx_int8", "avx512_vnni", "avx2_int8"):
        yield impl, matmul(2, 43, 35, "s8:u4:f32", "ab:any:ab", attr=attr(**grouped(32, "u4")))
    yield "avx512_vnni", matmul(3, 67, 17, "u8:s8:s32", "ab:ba:ab")
    for impl in ("amx_bf16", "avx512_bf16"):
        yield impl, matmul(3, 21, 19, "bf16:bf16:f32")
        yield impl, partial(dnn.AttentionDesc, **problem(3, 5, (1, 1), 13, "bf16", batch=1))


def simulator(**facts):
    engine = dnn.Engine("oclgrind")
    engine._backend.facts = attrs.evolve(engine._backend.facts, **facts)
    return dnn.Stream(engine)


def run(stream, pd):
    descs = {
        name: Desc((3, *desc.dims[1:]), desc.dtype) if dnn.RUNTIME in desc.dims else desc
        for name, desc in pd.args.items()
    }
    values = random_arguments(np.random.default_rng(0), descs)
    for name in {"indices", "positions", "offsets"} & values.keys() - set(pd.outputs):
        values[name] = np.reshape(
            sorted(INDICES) if name == "offsets" else INDICES, values[name].shape
        )
    if isinstance(pd, dnn.CacheWriteDesc):
        values |= {name: array for name, array in PAGING.items() if name in values}
    elif "block_table" in values:
        values["block_table"] = [[6, -1, 7], [2**31 - 1, 0, 3]]
        values["kv_lengths"], values["query_offsets"] = [2**31 - 1, 50], [-1, 1, 4]
    args = {name: dnn.Memory(pd.engine, desc) for name, desc in descs.items()}
    for name, array in values.items():
        args[name].write(stream, array)
    if "position" in args:
        args["position"] = 2
    primitive = pd.create()
    assert primitive.impl == pd.impl
    primitive.execute(stream, **args)
    return [args[name].numpy().astype(float) for name in pd.outputs if name != "scratchpad"]


def run_all(stream, problems, family="", forced=None):
    """Prints the name of each kernel, and stops at the first of which Oclgrind complains."""
    log = Path(os.environ["OCLGRIND_LOG"])
    for describe in problems:
        *impls, reference = describe(stream.engine).impls
        expected = None
        for impl in (
            reference,
            *([forced] if forced else [n for n in impls if n.startswith(family)]),
        ):
            pd = describe(stream.engine, impl=impl)
            results = run(stream, pd)
            assert not log.read_text(), f"{pd}\n{log.read_text()[:2000]}"
            expected = expected or results
            for result, values in zip(results, expected, strict=True):
                # Other tests judge the values. These show that the kernel ran to its end.
                np.testing.assert_allclose(result, values, 0.02, 0.02, err_msg=repr(pd))
            print(*(lowering.impl for lowering in pd._state.lowerings))


def plant(path, old, new):
    """Changes a kernel's text for the rest of this process."""
    read = source._read
    assert old in read(path)
    source._read = lambda name: read(name).replace(old, new) if name == path else read(name)
