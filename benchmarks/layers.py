"""The bandwidth of the small primitives, beside the driver's copy, in f32, f16 and bf16.

python benchmarks/layers.py [--dtypes f32 f16 bf16] [--tokens 16384]
"""

import argparse

import numpy as np
import pyopencl as cl
from _timing import time_host_paced, time_opencl

import dnnpy as dnn
from dnnpy import MemoryDesc

WIDTH, HEAD = 4096, 128


def cases(engine, dtype, tokens):
    """Each with the number of whole tensors that it reads or writes."""
    x, row = MemoryDesc((tokens, WIDTH), dtype), MemoryDesc((WIDTH,), dtype)
    heads = x.reshape((tokens, WIDTH // HEAD, HEAD))
    table = MemoryDesc((tokens, HEAD // 2), "f32")
    return image_cases(engine, dtype, tokens) | {
        "binary add": (dnn.BinaryDesc(engine, "add", x, x, x), 3),
        "eltwise swish": (dnn.EltwiseDesc(engine, "swish", x, alpha=1), 2),
        "swish backward": (dnn.EltwiseBackwardDesc(engine, "swish", x, x, alpha=1), 3),
        "softmax": (dnn.SoftmaxDesc(engine, x, scale=0.125), 2),
        "rms norm": (dnn.RmsNormDesc(engine, x, row), 2),
        "layer norm": (dnn.LayerNormDesc(engine, x, row, row), 2),
        "sum of rows": (dnn.ReductionDesc(engine, "sum", x, MemoryDesc((tokens, 1), dtype)), 1),
        "sum of columns": (dnn.ReductionDesc(engine, "sum", x, row.reshape((1, WIDTH))), 1),
        "sum of all": (dnn.ReductionDesc(engine, "sum", x, MemoryDesc((1, 1), "f32")), 1),
        "rope": (dnn.RopeDesc(engine, heads, table, table, token_axis=0), 2),
    }


def image_cases(engine, dtype, tokens):
    """Group norm reads src twice, but is counted as reading it once."""
    found = {}
    for tag in ("nhwc", "nchw"):
        x, half = (MemoryDesc((tokens // 256, 256, side, side), dtype, tag) for side in (64, 32))
        window, channels = {"kernel": 3, "strides": 2, "padding": 1}, MemoryDesc((256,), "f32")
        found |= {
            f"max pool {tag}": (dnn.PoolingDesc(engine, "max", x, half, **window), 1.25),
            f"bilinear {tag}": (dnn.ResamplingDesc(engine, "linear", half, x), 1.25),
            f"group norm {tag}": (dnn.GroupNormDesc(engine, x, channels, channels, groups=32), 2),
        }
    x, filters = (
        MemoryDesc(dims, dtype, "any") for dims in ((tokens // 256, 256, 64, 64), (256, 1, 1, 3, 3))
    )
    return found | {"depthwise 3x3": (dnn.ConvolutionDesc(engine, x, filters, x, padding=1), 2)}


def random_memory(stream, desc):
    """Repeats a short random pattern, which is quicker than converting a whole tensor."""
    pattern = np.random.default_rng(0).normal(size=32).astype(desc.dtype.numpy).view(np.uint8)
    memory = dnn.Memory(stream.engine, desc)
    cl.enqueue_fill_buffer(stream.queue, memory.buffer, pattern[: desc.nbytes], 0, desc.nbytes)
    return memory


def microseconds(stream, call):
    """On a CPU the kernels keep the host from reading its clock, so it times the whole queue."""
    if stream.engine.device.type & cl.device_type.GPU:
        return time_opencl(stream, [call])
    return np.median([time_host_paced(stream, [call], 3) for _ in range(5)])


def copy_call(stream, desc):
    to, source = (random_memory(stream, desc).buffer for _ in range(2))
    return lambda stream: cl.enqueue_copy(stream.queue, to, source)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtypes", nargs="+", default=["f32", "f16", "bf16"])
    parser.add_argument("--tokens", type=int, default=16384, help="a multiple of 256")
    options = parser.parse_args()
    stream = dnn.Stream(dnn.Engine(runtime="opencl"))
    print(stream.engine.device.name)
    for dtype in options.dtypes:
        whole = MemoryDesc((options.tokens, WIDTH), dtype)
        copy = 2 * whole.nbytes / microseconds(stream, copy_call(stream, whole)) / 1000
        print(f"{dtype:5}{'copy':16}{copy:8.1f} GB/s")
        for name, (pd, tensors) in cases(stream.engine, dtype, options.tokens).items():
            args = {
                argument: 0 if argument == "position" else random_memory(stream, desc)
                for argument, desc in pd.args.items()
            }
            speed = tensors * whole.nbytes / microseconds(stream, pd.create().bind(**args)) / 1000
            print(
                f"{dtype:5}{name:16}{speed:8.1f} GB/s {speed / copy:5.2f}x  {pd.impl}", flush=True
            )


if __name__ == "__main__":
    main()
