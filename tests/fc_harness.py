"""Judges a fully connected layer by float64 numpy."""

import math

import numpy as np
from harness import assert_within, dequantized, execute, gemm_error, random_arguments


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
