"""Runs imported weights on the device, and judges them by float64 numpy."""

import numpy as np

import dnnpy as dnn


def describe(engine, layer, rows=3, dtype="f32"):
    outputs, columns = layer.desc.dims
    src, dst = dnn.MemoryDesc((rows, columns), dtype), dnn.MemoryDesc((rows, outputs), dtype)
    return dnn.FullyConnectedDesc(engine, src, layer.desc, dst, layer.bias_desc, layer.attr())


def run(stream, layer, x):
    engine = stream.engine
    pd = describe(engine, layer, len(x))
    if layer.input_order is not None:
        x = x[:, layer.input_order]
    src = dnn.Memory.from_numpy(engine, x, pd.args["src"])
    dst = dnn.Memory.from_numpy(engine, np.full(pd.args["dst"].dims, np.nan), pd.args["dst"])
    pd.create().execute(stream, src=src, dst=dst, **layer.upload(stream, pd, src_is_reordered=True))
    return dst.numpy()


def check_on_device(stream, layer, weights, bias=0):
    """`weights` are the expected floats, [OC, IC]."""
    x = np.random.default_rng(1).standard_normal((3, weights.shape[1])).astype(np.float32)
    weights = weights.astype(np.float64)
    bound = (abs(x) @ abs(weights).T + abs(bias)) * 2.0**-19
    assert (abs(run(stream, layer, x) - (x @ weights.T + bias)) <= bound).all()
