"""Runs concat -> relu -> fully connected in nChw16c, with the inputs as given and reordered.

13 channels first push the other 1024 off their blocks of 16. With the 1024 first, the concat copies
whole blocks, and the layer's weights are permuted once to match.
"""

import timeit

import numpy as np

import dnnpy as dnn
from dnnpy.consumers import Activation, FullyConnected, Output

BATCH, CHANNELS, PLANE, OUTPUTS = 8, [13, 1024], (14, 14), 10


def features(count):
    return dnn.MemoryDesc((BATCH, count, *PLANE), "s8", "nChw16c")


def main():
    engine = dnn.Engine()
    stream = dnn.Stream(engine)
    joined = features(sum(CHANNELS))
    concat = dnn.ConcatDesc(engine, [features(count) for count in CHANNELS], 1, joined)
    relu = dnn.EltwiseDesc(engine, "relu", joined)
    layer = dnn.FullyConnectedDesc(
        engine,
        src=joined,
        weights=dnn.MemoryDesc((OUTPUTS, *joined.dims[1:]), "s8", "any"),
        dst=dnn.MemoryDesc((BATCH, OUTPUTS), "s32"),
    )

    rng = np.random.default_rng(0)
    arrays = [rng.integers(-9, 10, src.dims) for src in concat.srcs]
    matrix = rng.integers(-9, 10, layer.args["weights"].dims)
    expected = np.einsum("nchw,ochw->no", np.concatenate(arrays, 1).clip(0), matrix)
    inputs = [
        dnn.Memory.from_numpy(engine, *pair) for pair in zip(arrays, concat.srcs, strict=True)
    ]
    weights = dnn.Memory.from_numpy(engine, matrix, layer.args["weights"])

    def run(label, concat, inputs, weights):
        middle, result = dnn.Memory(engine, joined), dnn.Memory(engine, layer.args["dst"])
        join = concat.create().bind(dst=middle, **{f"src_{i}": m for i, m in enumerate(inputs)})
        join(stream).wait()
        seconds = min(timeit.repeat(lambda: join(stream).wait(), number=1, repeat=20))
        relu.create().execute(stream, src=middle, dst=middle)
        layer.create().execute(stream, src=middle, weights=weights, dst=result)
        print(
            f"{label}: the concat takes {seconds * 1e6:.0f} us on {concat.impl}, "
            f"and the result equals numpy's: {np.array_equal(result.numpy(), expected)}"
        )

    consumer = FullyConnected(layer)
    better = dnn.ConcatOrder(concat, [Activation([consumer])])
    permuted = better.permute(consumer, weights=weights)["weights"]
    print(f"On {engine.device.name.strip()}, channels {CHANNELS} become", end=" ")
    print([CHANNELS[index] for index in better.order])
    run("as given ", concat, inputs, weights)
    run("reordered", better.concat, [inputs[index] for index in better.order], permuted)

    kept = dnn.ConcatOrder(concat, [Activation([consumer, Output()])])
    print(f"If the relu's result were returned too, the order would stay: {kept.reason}")


if __name__ == "__main__":
    main()
