"""Concat and reorder beside a device copy, and beside PyTorch where it has CUDA.

    python benchmarks/concat.py [--batch 64] [--more] [--compile-only]

A row's share of the copy counts only dst's logical bytes, so moving padding earns nothing.
Every row's result is first compared with numpy. The last lines say what the input order gains.
"""

import argparse
import math
from typing import NamedTuple

import numpy as np
import pyopencl as cl
from _timing import time_host_paced, time_opencl, time_torch

import dnnpy as dnn

CHANNELS = (13, 1024, 67)
DTYPES = ("f16", "s8")


class Case(NamedTuple):
    label: str
    channels: tuple[int, ...]
    src_tag: str
    dst_tag: str
    side: int = 56
    relu: bool = False

    def dims(self, batch, channels):
        """Smaller planes get a larger batch, so that every case moves about as much."""
        return (batch * (56 // self.side) ** 2, channels, self.side, self.side)

    def describe(self, engine, dtype, batch):
        srcs = [dnn.MemoryDesc(self.dims(batch, c), dtype, self.src_tag) for c in self.channels]
        dst = dnn.MemoryDesc(self.dims(batch, sum(self.channels)), dtype, self.dst_tag)
        if len(srcs) == 1:
            return dnn.ReorderDesc(engine, srcs[0], dst)
        attr = dnn.Attr(post_ops=[dnn.post_ops.Eltwise("relu")] * self.relu)
        return dnn.ConcatDesc(engine, srcs, 1, dst, attr)

    def columns(self):
        channels = ", ".join(map(str, self.channels[:3])) + ", ..." * (len(self.channels) > 3)
        layouts = " to ".join(dict.fromkeys((self.src_tag, self.dst_tag)))
        return f"{self.label} | {channels} | {self.side} | {layouts}"


def reorders(channels, *pairs, side=56):
    both_ways = (tags for pair in pairs for tags in (pair.split(), pair.split()[::-1]))
    return [Case("reorder", (channels,), *tags, side) for tags in both_ways]


GIVEN_ORDER = Case("order as given", (13, 1024), "nChw16c", "nChw16c")
BETTER_ORDER = Case("better order", (1024, 13), "nChw16c", "nChw16c")
CASES = (
    Case("concat", CHANNELS, "nchw", "nchw"),
    Case("concat", CHANNELS, "nhwc", "nhwc"),
    Case("concat, aligned", (16, 1024, 64), "nChw16c", "nChw16c"),
    Case("concat, misaligned", CHANNELS, "nChw16c", "nChw16c"),
    GIVEN_ORDER,
    BETTER_ORDER,
    *reorders(sum(CHANNELS), "nchw nhwc", "nchw nChw16c", "nhwc nChw16c"),
)
MORE_CASES = (
    Case("concat", CHANNELS, "nchw", "nchw", side=7),
    Case("concat", (13, 1024), "nhwc", "nhwc"),
    Case("concat, misaligned", CHANNELS, "nChw32c", "nChw32c"),
    Case("concat with relu", CHANNELS, "nhwc", "nhwc", relu=True),
    Case("concat with relu", CHANNELS, "nChw16c", "nChw16c", relu=True),
    Case("concat of 1000", (1,) * 1000, "nchw", "nchw"),
    Case("concat", CHANNELS, "nchw", "nhwc"),
    *reorders(1037, "nchw nhwc", side=55),
    *reorders(1024, "nchw nhwc", "nchw nChw16c", side=7),
)


class Buffers:
    """Two buffers that every case shares, each far larger than a cache."""

    def __init__(self, stream, nbytes):
        self.engine = stream.engine
        self.read, self.written = (
            cl.Buffer(self.engine.context, cl.mem_flags.READ_WRITE, nbytes) for _ in range(2)
        )
        # Without bit 2 no float is NaN. The period is prime, so no misplaced row goes unseen.
        noise = np.random.default_rng(0).integers(0, 256, 1_000_003, np.uint8) & 0xFB
        cl.enqueue_copy(stream.queue, self.read, np.resize(noise, nbytes))
        stream.wait()

    def arguments(self, pd):
        args, offset = {}, 0
        for name, desc in pd.args.items():
            if name == "dst":
                args[name] = dnn.Memory.from_buffer(self.engine, desc, self.written)
            else:
                args[name] = dnn.Memory.from_buffer(self.engine, desc, self.read, offset)
                offset += -(-desc.nbytes // 256) * 256
        return args

    def copy(self, nbytes):
        return lambda stream: cl.enqueue_copy(
            stream.queue, self.written, self.read, byte_count=nbytes
        )


def verify(case, args):
    """Compares the last image, which lies furthest into every tensor."""
    images = {
        name: memory.submemory((1, *memory.desc.dims[1:]), (memory.desc.dims[0] - 1, 0, 0, 0))
        for name, memory in args.items()
    }
    result = images.pop("dst").numpy()
    expected = np.concatenate([image.numpy() for image in images.values()], 1)
    expected = expected.clip(0) if case.relu else expected
    assert np.array_equal(result, expected), "the result differs from numpy's"


def time_call(stream, call):
    if stream.engine.device.type & cl.device_type.GPU:
        return time_opencl(stream, [call])
    return min(time_host_paced(stream, [call], 2) for _ in range(4))


def time_peer(case, dtype, batch):
    """`torch.cat`, or `copy_` for a reorder; None for what PyTorch cannot do in one call."""
    import torch

    formats = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}
    if case.relu or not {case.src_tag, case.dst_tag} <= formats.keys():
        return None

    def tensor(channels, tag):
        kind = {"f16": torch.float16, "s8": torch.int8}[dtype]
        shape = case.dims(batch, channels)
        return torch.empty(shape, dtype=kind, device="cuda", memory_format=formats[tag]).fill_(3)

    srcs = [tensor(channels, case.src_tag) for channels in case.channels]
    dst = tensor(sum(case.channels), case.dst_tag)
    if len(srcs) == 1:
        return time_torch([lambda: dst.copy_(srcs[0])])
    return time_torch([lambda: torch.cat(srcs, 1, out=dst)])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--more", action="store_true", help="odd sizes, relu, many sources instead")
    parser.add_argument("--compile-only", action="store_true", help="only fill the program cache")
    options = parser.parse_args()
    engine, batch = dnn.Engine(runtime="opencl"), options.batch
    stream = dnn.Stream(engine)
    cases = MORE_CASES if options.more else CASES
    rows = [(case, t, case.describe(engine, t, batch)) for t in DTYPES for case in cases]
    primitives = [pd.create() for _, _, pd in rows]
    if options.compile_only:
        return

    buffers = Buffers(stream, max(pd.args["dst"].nbytes for _, _, pd in rows) * 9 // 8)
    print(f"{engine.device.name}, batch {batch}")
    print(
        "| case | channels | side | layouts | type | kernel | µs | GB/s | of a copy | x PyTorch |"
    )
    print("|---" * 10 + "|")
    times = {}
    for (case, dtype, pd), primitive in zip(rows, primitives, strict=True):
        args = buffers.arguments(pd)
        call = primitive.bind(**args)
        call(stream)
        verify(case, args)
        nbytes = math.prod(pd.args["dst"].dims) * dnn.DType(dtype).bits // 8
        ours, copy = (time_call(stream, each) for each in (call, buffers.copy(nbytes)))
        peer = time_peer(case, dtype, batch) if "NVIDIA" in engine.device.vendor else None
        times[case, dtype] = ours
        print(
            f"| {case.columns()} | {dtype} | {pd.impl} | {ours:.0f} "
            f"| {2 * nbytes / ours / 1000:.0f} | {copy / ours:.0%} "
            f"| {f'{peer / ours:.2f}' if peer else ''} |",
            flush=True,
        )
    for dtype in DTYPES if BETTER_ORDER in cases else ():
        gain = times[GIVEN_ORDER, dtype] / times[BETTER_ORDER, dtype]
        print(f"In {dtype} the better order is {gain:.2f} times as fast.")


if __name__ == "__main__":
    main()
