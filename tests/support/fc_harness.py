"""Fully connected layers of each kind, and their judge in float64 numpy."""

import math

import numpy as np
from harness import assert_within, dequantized, execute, gemm_error, random_arguments

import dnnpy as dnn
from dnnpy import Attr, MemoryDesc, Quant
from dnnpy.post_ops import Eltwise, Sum


def grouped(size, dtype):
    return Quant(mask=3, groups=(1, size), dtype=dtype, tag="any")


LAYERS = {
    "dense": ("f32", "f32", "f32", Attr(post_ops=[Eltwise("relu", 0.1), Sum(0.5)])),
    "half": ("f16", "f16", "f16", Attr()),
    "int8": ("f16", "s8", "f16", Attr(scales={"weights": Quant(mask=1)})),
    "int4": (
        *("f16", "u4", "f16"),
        Attr(scales={"weights": grouped(32, "f16")}, zero_points={"weights": grouped(64, "u4")}),
    ),
    "odd groups": (
        *("bf16", "s4", "f32"),
        Attr(scales={"weights": grouped(12, "f32"), "src": Quant(mask=2)}),
    ),
    "odd zero points": (
        *("f32", "u8", "f32"),
        Attr(scales={"weights": grouped(48, "f32")}, zero_points={"weights": grouped(6, "u8")}),
    ),
    "exact": ("u8", "s8", "s32", Attr(zero_points={"src": Quant(), "weights": grouped(32, "s8")})),
    "integer groups": (
        *("s8", "u4", "f32"),
        Attr(scales={"weights": grouped(32, "f16"), "src": grouped(64, "f32")}),
    ),
    "fp4": ("f8_e4m3", "f4_e2m1", "bf16", Attr(scales={"weights": grouped(32, "e8m0")})),
}


def typed_layer(engine, name, batch, inputs, outputs, impl=None, tags=(None, "any")):
    src, weights, dst, attr = LAYERS[name]
    return dnn.FullyConnectedDesc(
        engine,
        MemoryDesc((batch, inputs), src, tags[0]),
        MemoryDesc((outputs, inputs), weights, tags[1]),
        MemoryDesc((batch, outputs), dst),
        None if dst == "s32" else MemoryDesc((outputs,), "f32"),
        attr,
        impl=impl,
    )


def as_matrices(src, weights):
    """src as [rows.., features], and weights as [features, OC]."""
    features = math.prod(weights.shape[1:])
    rows = src.shape[: 1 - weights.ndim]
    return src.reshape(*rows, features), weights.reshape(len(weights), features).T


def check_fc(pd, stream, rng, descs=None, misalign=0):
    """`descs` gives the real descriptors of the arguments that have RUNTIME values."""
    values = random_arguments(rng, {**pd.args, **(descs or {})})
    if quant := pd.attr.precomputed_reductions.get("src"):
        starts = np.arange(0, values["src"].shape[-1], quant.groups[1])
        values["src_reductions"] = np.add.reduceat(values["src"], starts, axis=-1)
    result = execute(pd, stream, values, descs, misalign)["dst"]
    src, weights = as_matrices(*(dequantized(values, pd.attr, n) for n in ("src", "weights")))
    bias = values.get("bias", 0)
    error = gemm_error(src, weights, pd.args["src"].dtype, pd.attr) + np.abs(bias) * 2.0**-23
    assert_within(result, src @ weights + bias, error, values, pd.attr, pd.args["dst"].dtype)
