"""The generic gemm kernels on an NVIDIA card, beside cuBLAS and a plain read, with a cold cache.

Usage: python benchmarks/generic_gemm.py [tiles] [gemv] [attention] [dot]
"""

import functools
import sys

import numpy as np
import pyopencl as cl
from _timing import copies_for, time_opencl, time_plain_read, time_torch

import dnnpy as dnn
from dnnpy import MemoryDesc as Desc

CACHE_LENGTH = 4096
INT4 = dnn.Attr(
    scales={"weights": dnn.Quant(mask=3, groups=(128, 1), dtype="f16")},
    zero_points={"weights": dnn.Quant(mask=3, groups=(128, 1), dtype="u4")},
)


@functools.cache
def random_block(context, dtype):
    rng, count = np.random.default_rng(0), 2**22
    if dtype.is_integer:
        values = rng.integers(0, 256, count, np.uint8)
    else:
        values = rng.normal(size=count).astype(dtype.numpy).view(np.uint8)
    return cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=values)


def random_memory(stream, desc):
    memory, block = dnn.Memory(stream.engine, desc), random_block(stream.engine.context, desc.dtype)
    for start in range(0, desc.nbytes, block.size):
        size = min(block.size, desc.nbytes - start)
        cl.enqueue_copy(stream.queue, memory.buffer, block, byte_count=size, dst_offset=start)
    return memory


def time_matmul(stream, pd, descs=None):
    descs, primitive = descs or pd.args, pd.create()
    calls = [
        primitive.bind(**{name: random_memory(stream, desc) for name, desc in descs.items()})
        for _ in range(copies_for(sum(desc.nbytes for desc in descs.values())))
    ]
    return time_opencl(stream, calls, repeats=3)


def time_cublas(src_dims, weights_dims, dtype, transposed=False):
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    dtype = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[dtype]

    def call():
        src = torch.randn(src_dims, dtype=dtype, device="cuda")
        weights = torch.randn(weights_dims, dtype=dtype, device="cuda")
        return functools.partial(
            torch.matmul, src, weights.mT.contiguous().mT if transposed else weights
        )

    nbytes = int(np.prod(src_dims) + np.prod(weights_dims)) * dtype.itemsize
    return time_torch([call() for _ in range(copies_for(nbytes))], repeats=3)


def generic_matmul(stream, m, k, n, src="f32", weights="f32", tag="ab"):
    descs = Desc((m, k), src), Desc((k, n), weights, tag), Desc((m, n), src)
    attr = INT4 if weights == "u4" else None
    return dnn.MatmulDesc(stream.engine, *descs, attr=attr, impl="generic")


def attention_descs(step, dtype, t):
    """Eight heads of keys or values, each serving four heads of queries."""
    queries = Desc((8, 4, 128), dtype)
    scores = Desc((8, 4, t), dtype, strides=(4 * CACHE_LENGTH, CACHE_LENGTH, 1))
    if step == "scores":
        keys = Desc((8, 128, t), dtype, strides=(128 * CACHE_LENGTH, 1, 128))
        return {"src": queries, "weights": keys, "dst": scores}
    values = Desc((8, t, 128), dtype, strides=(128 * CACHE_LENGTH, 128, 1))
    return {"src": scores, "weights": values, "dst": queries}


def report(label, pd, ours, peer_name, peer):
    kernel = pd.impl.rpartition(":")[2]
    print(f"{label:42} {kernel:6}{ours:9.1f} us   {peer_name:10}{peer:9.1f} us {peer / ours:6.2f}x")


def tiles(stream):
    shapes = [(size,) * 3 for size in (4096, 1024, 256)] + [(m, 4096, 4096) for m in (16, 128)]
    for m, k, n in shapes:
        for tag in ("ab", "ba"):
            pd = generic_matmul(stream, m, k, n, tag=tag)
            peer = time_cublas((m, k), (k, n), "f32", tag == "ba")
            report(f"f32 {m}x{k}x{n} weights {tag}", pd, time_matmul(stream, pd), "cuBLAS", peer)


def gemv(stream):
    for m, k, n in ((1, 8192, 28672), (1, 4096, 4096), (8, 8192, 28672)):
        for dtype in ("f16", "u4"):
            peer = time_plain_read(stream, Desc((k, n), dtype).nbytes)
            for tag in ("any", "ab", "ba"):
                pd = generic_matmul(stream, m, k, n, "f16", dtype, tag)
                label = f"{dtype} {m}x{k}x{n} weights {tag}"
                report(label, pd, time_matmul(stream, pd), "plain read", peer)


def attention(stream):
    for step in ("scores", "mix"):
        for dtype in ("f16", "bf16", "f32"):
            open_descs = attention_descs(step, dtype, dnn.RUNTIME)
            pd = dnn.MatmulDesc(stream.engine, **open_descs, impl="generic")
            for t in (37, 500, CACHE_LENGTH):
                descs = attention_descs(step, dtype, t)
                peer = time_cublas(
                    descs["src"].dims, descs["weights"].dims, dtype, step == "scores"
                )
                report(f"{dtype} {step} T={t}", pd, time_matmul(stream, pd, descs), "cuBLAS", peer)


def dot(stream):
    for dtype in ("f32", "f16"):
        pd = generic_matmul(stream, 1, 2**26, 1, dtype, dtype)
        peer = time_plain_read(stream, 2 * pd.args["src"].nbytes)
        report(f"{dtype} dot of 2^26", pd, time_matmul(stream, pd), "plain read", peer)


if __name__ == "__main__":
    sections = {section.__name__: section for section in (tiles, gemv, attention, dot)}
    gpu = dnn.Stream(dnn.Engine("gpu", runtime="opencl"))
    print(gpu.engine.device.name)
    for name in sys.argv[1:] or sections:
        sections[name](gpu)
