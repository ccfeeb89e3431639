"""NaN and inf reach exactly the results that they reach in IEEE arithmetic, on every kernel."""

import numpy as np
import pytest
from harness import dequantized, execute, random_arguments

import dnnpy as dnn
from dnnpy import MemoryDesc

GROUPED = dnn.Attr(
    scales={"weights": dnn.Quant(0b11, (64, 1), "f16")},
    zero_points={"weights": dnn.Quant(0b11, (64, 1), "u4")},
)


def kinds(values):
    """0 for a finite value, and else the value."""
    return np.where(np.isfinite(values), 0, values)


def check_every_kernel(stream, problem, values):
    attr = problem.get("attr", dnn.Attr())
    with np.errstate(invalid="ignore"):
        terms = values["src"][:, :, None] * dequantized(values, attr, "weights")
        expected = kinds(terms.sum(axis=1))
    assert {0, np.inf, -np.inf} <= set(expected.flat) and np.isnan(expected).any()
    wrong = {}
    for impl in dnn.MatmulDesc(stream.engine, **problem).impls:
        result = kinds(
            execute(dnn.MatmulDesc(stream.engine, **problem, impl=impl), stream, values)["dst"]
        )
        differs = (result != expected) & ~(np.isnan(result) & np.isnan(expected))
        if differs.any():
            at = tuple(np.argwhere(differs)[0].tolist())
            wrong[impl] = f"{result[at]} at {at}, not {expected[at]}"
    assert not wrong


def described(m, k, n, dtype, weights):
    return {
        "src": MemoryDesc((m, k), dtype),
        "weights": MemoryDesc((k, n), weights, "any"),
        "dst": MemoryDesc((m, n), dtype),
    }


def spoil_rows(src):
    """The ends of K are where a kernel that pads with zeros would make NaN of inf."""
    src[0, -1], src[1, 0], src[3, 40] = np.inf, -np.inf, np.nan
    src[-1, [5, -2]] = np.inf


@pytest.mark.parametrize(("dtype", "k", "n"), [("f32", 67, 35), ("bf16", 72, 40)])
def test_dense(stream, rng, dtype, k, n):
    problem = described(7, k, n, dtype, dtype)
    values = random_arguments(rng, problem)
    spoil_rows(values["src"])
    weights = values["weights"]
    weights[-1, -1], weights[0, 3], weights[9, 8], weights[-1, 0] = np.inf, -np.inf, np.nan, 0
    check_every_kernel(stream, problem, values)


def test_quantized_weights(stream, rng):
    """A weight that equals its zero point is 0, and makes NaN of inf; the others keep its sign."""
    problem = described(7, 192, 40, "f16", "u4") | {"attr": GROUPED}
    values = random_arguments(rng, dnn.MatmulDesc(stream.engine, **problem).args)
    spoil_rows(values["src"])
    values["weights_scales"][1, 6] = np.nan
    check_every_kernel(stream, problem, values)
