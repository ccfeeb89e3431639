"""GoogLeNet's Inception block 4d in s8, with its branches joined as published, and reordered.

In nChw32c, a first branch of 112 channels pushes the other three off their blocks, so a concat must
copy them all. With that branch last, each writes straight into its part of the result. The weights
of the convolutions that read it are permuted once to match.
"""

import statistics
import timeit

import numpy as np

import dnnpy as dnn
from dnnpy import consumers
from dnnpy.post_ops import Eltwise

BATCH, INPUTS, SIDE = 8, 512, 14
# The layers of each branch: channels and kernel size, or a pooling.
BRANCHES = [[(112, 1)], [(144, 1), (288, 3)], [(32, 1), (64, 5)], ["pool", (64, 1)]]
READERS = [[(160, 1)], ["pool", (128, 1)]]  # Two branches of the next block start so.


def features(count):
    return dnn.MemoryDesc((BATCH, count, SIDE, SIDE), "s8", "nChw32c")


def describe(engine, layer, src, dst=None):
    if layer == "pool":
        return dnn.PoolingDesc(engine, "max", src, src, kernel=3, padding=1)
    channels, size = layer
    weights = dnn.MemoryDesc((channels, src.dims[1], size, size), "s8", "any")
    # A relu, whose results are scaled to about the range of s8.
    fused = [Eltwise("relu"), Eltwise("linear", alpha=0.2 / size / src.dims[1] ** 0.5)]
    attr = dnn.Attr(post_ops=fused)
    dst = dst or features(channels)
    return dnn.ConvolutionDesc(engine, src, weights, dst, attr=attr, padding=size // 2)


def bind(pd, src, dst=None, better=None, consumer=None):
    """The call and its result. Weights of one shape are always the same random numbers."""
    args = {"src": src, "dst": dst or dnn.Memory(pd.engine, pd.args["dst"])}
    if weights := pd.args.get("weights"):
        values = np.random.default_rng(0).integers(-8, 9, weights.dims)
        args["weights"] = dnn.Memory.from_numpy(pd.engine, values, weights)
    args = better.permute(consumer, **args) if consumer else args
    return pd.create().bind(**args), args["dst"]


def network(stream, images, reorders):
    """A recorded step, the memories that it leaves its results in, and the branches' order."""
    engine, calls = stream.engine, []
    parts = [features(branch[-1][0]) for branch in BRANCHES]
    joined = dnn.Memory(engine, features(sum(part.dims[1] for part in parts)))
    concat = dnn.ConcatDesc(engine, parts, 1, joined.desc)

    direct, pooled = (describe(engine, branch[-1], joined.desc) for branch in READERS)
    first, second = consumers.Convolution(direct), consumers.Convolution(pooled)
    readers = [first, consumers.Pooling([second])] + [consumers.Output()] * (not reorders)
    better = dnn.ConcatOrder(concat, readers)

    copied, in_place = {}, []
    for place, index in enumerate(better.order):
        x, view = images, better.concat.src_views[place]
        for layer in BRANCHES[index][:-1]:
            call, x = bind(describe(engine, layer, x.desc), x)
            calls.append(call)
        last = describe(engine, BRANCHES[index][-1], x.desc, view)
        call, x = bind(last, x, view and joined.view(view))
        calls.append(call)
        if view:
            in_place.append(place)
        else:
            copied[f"src_{place}"] = x
    rest = dnn.ConcatDesc(engine, better.concat.srcs, 1, joined.desc, in_place=in_place)
    calls.append(rest.create().bind(dst=joined, **copied))

    pool, maxima = bind(describe(engine, "pool", joined.desc), joined)
    ends = bind(direct, joined, None, better, first), bind(pooled, maxima, None, better, second)
    with stream.record() as step:
        for call in (*calls, pool, *(call for call, _ in ends)):
            call(stream)
    return step, [result for _, result in ends], better.order


def main():
    stream = dnn.Stream(dnn.Engine())
    pixels = np.random.default_rng(1).integers(0, 128, features(INPUTS).dims)
    images = dnn.Memory.from_numpy(stream.engine, pixels, features(INPUTS))
    steps, results, orders = zip(*(network(stream, images, r) for r in (False, True)), strict=True)
    rounds = [
        [timeit.timeit(lambda step=step: step(stream).wait(), number=1) for step in steps]
        for _ in range(21)
    ]
    print(stream.engine)
    for order, times in zip(orders, zip(*rounds, strict=True), strict=True):
        channels = [BRANCHES[index][-1][0] for index in order]
        print(f"channels {channels}: {statistics.median(times) * 1e3:.2f} ms")
    print(f"speed-up: {statistics.median(old / new for old, new in rounds):.2f}x")
    before, after = (np.concatenate([each.numpy() for each in own], 1) for own in results)
    print(f"the results, of {len(np.unique(after))} values, are equal: {(before == after).all()}")


if __name__ == "__main__":
    main()
