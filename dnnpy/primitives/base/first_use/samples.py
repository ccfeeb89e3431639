"""Random arguments for a problem, and how far two kernels' results on them may differ.

The values have few bits and the scales are powers of two. Products and sums are then exact in
nearly any order and precision, so that even a post-op with a step in it gives equal results.
"""

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ...._codegen.attention_problem import AttentionProblem
from ...._codegen.problem import GemmProblem, Problem
from ...._codegen.view import View
from ...._core.dtypes import DType, largest
from ...._core.host_layout import convert
from ....gpu.generic.reduction.problems import ReductionProblem

Array = NDArray[Any]

_DISTINCT = ("indices", "positions", "position", "causal_offset", "block_table")


def sample(problem: Problem, name: str, rng: np.random.Generator) -> Array:
    """The values of view `name`. An output gets some too, which a kernel must replace."""
    view = problem.views[name]
    pairs = zip(view.desc.dims, view.axes, strict=True)
    shape = tuple(1 if axis.repeats else dim for dim, axis in pairs)
    values = convert(_values(problem, name, shape, rng), view.dtype)
    return np.broadcast_to(values, view.desc.dims)


def _values(problem: Problem, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    views, dtype = problem.views, problem.views[name].dtype
    owner = views.get(name.removesuffix("_zero_points"), views[name])
    if name in _DISTINCT:
        return rng.permutation(math.prod(shape)).reshape(shape)
    if name == "kv_lengths":
        capacity = views.get("key_cache", views["key"]).extents[2]
        capacity *= views["block_table"].extents[1] if "block_table" in views else 1
        return np.maximum(1, capacity - 3 - 37 * np.arange(shape[0]))
    if name == "query_offsets":
        return np.linspace(0, problem.m, shape[0]).astype(int)
    if name == "offsets":
        end = problem.k if isinstance(problem, GemmProblem) and problem.is_ragged_k else problem.m
        return np.linspace(0, end, shape[0] + 1)[1:].astype(int)
    if name == "variance":
        return rng.integers(1, 16, shape)
    if name == "src" and isinstance(problem, ReductionProblem) and problem.alg == "mul":
        return rng.choice([-1, 1], shape) if dtype.numpy.kind != "u" else np.ones(shape)
    if name == "dropout_probability":
        return np.full(shape, 0.5)
    if name.endswith(("mask", "cond")) and dtype.is_integer:
        return rng.integers(0, 2, shape)
    if name.endswith("_zero_points") and owner.dtype.is_integer:
        low, high = _range(owner.dtype)
        least, most = _range(dtype) if dtype.is_integer else (-8, 8)
        return rng.integers(max(low, least), min(high, most) + 1, shape)
    if dtype.is_integer:
        low, high = _range(dtype)
        if _would_saturate(problem, name):
            low, high = max(low, -2), 1
        return rng.integers(low, high + 1, shape)
    if name.endswith(("_scales", "_super_mins")) or dtype == DType.e8m0:
        # The integers that it multiplies come to about 1.
        factors = {name.replace("_super", ""), name.removesuffix("_scales").removesuffix("_super")}
        integers = [views[f] for f in factors & views.keys() if views[f].dtype.is_integer]
        bits = sum(min(view.dtype.bits, 8) - 2 for view in integers if not view.written)
        return 2.0 ** (rng.integers(-1, 1, shape) + max(-bits, ml_dtypes.finfo(dtype.numpy).minexp))
    return rng.integers(-15, 16, shape) / 8


def _range(dtype: DType) -> tuple[int, int]:
    bits = min(dtype.bits, 8)
    return (0, 2**bits - 1) if dtype.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _would_saturate(problem: Problem, name: str) -> bool:
    """Whether sums of the operand's whole range would all lie beyond dst's."""
    is_unscaled = name in ("src", "weights") and f"{name}_scales" not in problem.views
    is_narrow = problem.dst.dtype.bits <= 8 or problem.dst.dtype == DType.f16
    return isinstance(problem, GemmProblem) and is_unscaled and is_narrow


def difference(problem: Problem, view: View, got: Array, expected: Array) -> str | None:
    """In words, if it is more than rounding explains."""
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    with np.errstate(all="ignore"):
        typical = np.sqrt(np.mean(np.nan_to_num(expected, posinf=0, neginf=0) ** 2))
        limit = largest(view.dtype)  # At the edge of the range, rounding decides on infinity.
        got, expected = (np.clip(values, -limit - 1, limit) for values in (got, expected))
        size = np.abs(expected)
        if view.dtype.is_integer:
            step: Any = 1 if view.dtype.bits < 32 or problem.has_epilogue else 0
        else:
            info = ml_dtypes.finfo(view.dtype.numpy)
            step = np.maximum(float(info.eps) * size, float(info.smallest_subnormal))
        allowed = step + _tolerance(problem) * (size + typical)
        is_same = (got == expected) | (np.isnan(got) & np.isnan(expected))
        wrong = np.argwhere(~(is_same | (np.abs(got - expected) <= allowed)))
    if not len(wrong):
        return None
    first = tuple(wrong[0].tolist())
    return (
        f"{len(wrong)} of {got.size} values differ from the reference's, such as "
        f"{got[first]:g} for {expected[first]:g} at {first}"
    )


def _tolerance(problem: Problem) -> float:
    """As a share of a result's magnitude plus that of a typical one."""
    if isinstance(problem, AttentionProblem):
        return 2**-5 if problem.query.dtype.bits < 32 else 2**-10
    if isinstance(problem, GemmProblem) and not problem.sums_integers:
        if problem.fpmath != "strict" or problem.accumulation in ("relaxed", "any", "f16"):
            return 2**-4
        if problem.src.dtype.bits < 32:  # Dequantized weights may be rounded to 16 bits.
            return 2**-6
    return 2**-12
