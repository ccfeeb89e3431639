"""The float64 references of convolution, pooling, resampling, reduction, the norms and softmax."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .bounds import ULP, Bounds
from .formats import FORMATS, Array
from .problem import Dims, Problem

_Data = dict[str, Array]
_Index = tuple[Any, ...]
_EXACT_BELOW = 2.0**24
_SUMMED = 64 * ULP
"""What an f32 sum of inexact terms may lose, with the functions before and after it."""


def _taps(
    problem: Problem, kernel: Dims, inputs: Dims, outputs: Dims
) -> Iterator[tuple[Dims, _Index, _Index]]:
    """Each tap, with the places that it reads and the outputs for which those exist."""
    window = [problem.settings[name] for name in ("strides", "padding", "dilation")]
    for tap in np.ndindex(kernel):
        reads, writes = [], []
        for k, size, made, stride, (before, _), apart in zip(
            tap, inputs, outputs, *window, strict=True
        ):
            places = np.arange(made) * stride - before + k * apart
            inside = np.flatnonzero((places >= 0) & (places < size))
            if inside.size:
                writes.append(slice(inside[0], inside[-1] + 1))
                reads.append(slice(places[inside[0]], places[inside[-1]] + 1, stride))
        if len(reads) == len(kernel):
            yield tap, (..., *reads), (..., *writes)


def convolved(problem: Problem, src: Array, weights: Array) -> Array:
    dims = problem.tensors["dst"].dims
    weights = weights if weights.ndim > src.ndim else weights[None]
    (groups, outputs, inputs), kernel = weights.shape[:3], weights.shape[3:]
    src = src.reshape(len(src), groups, inputs, *src.shape[2:])
    dst = np.zeros((dims[0], groups, outputs, *dims[2:]))
    is_transposed = problem.kind == "deconv"
    larger, smaller = (dst, src) if is_transposed else (src, dst)
    for tap, spread, dense in _taps(problem, kernel, larger.shape[3:], smaller.shape[3:]):
        read, write = (dense, spread) if is_transposed else (spread, dense)
        part = src[read]
        columns = part.reshape(*part.shape[:3], math.prod(part.shape[3:]))
        of_tap: _Index = (..., *tap)
        dst[write] += (weights[of_tap] @ columns).reshape(dst[write].shape)
    return dst.reshape(dims)


def _pooled(problem: Problem, x: Array, data: _Data) -> Bounds:
    dst, kernel = problem.tensors["dst"], problem.settings["kernel"]
    is_max, counts = problem.alg == "max", np.zeros(dst.dims[2:])
    total = np.full(dst.dims, FORMATS[dst.dtype].lowest if is_max else 0, np.float64)
    for _, read, write in _taps(problem, kernel, x.shape[2:], dst.dims[2:]):
        total[write] = np.maximum(total[write], x[read]) if is_max else total[write] + x[read]
        counts[write] += 1
    if is_max:
        return Bounds.exactly(total).in_f32()
    divisor = counts if problem.alg == "avg_exclude_padding" else math.prod(kernel)
    return Bounds.exactly(total) / Bounds.exactly(divisor)


def _resampled(problem: Problem, x: Array, data: _Data) -> Bounds:
    largest, dims = np.abs(x).max(initial=0), problem.tensors["dst"].dims
    for axis, made in enumerate(dims[2:], 2):
        size, odd = x.shape[axis], 2 * np.arange(made) + 1
        if problem.alg == "nearest":
            x = x.take(odd * size // (2 * made), axis)
            continue
        places = (odd * size / (2 * made) - 0.5).clip(0, size - 1)
        low, high = (x.take(end(places).astype(int), axis) for end in (np.floor, np.ceil))
        x = low + (high - low) * (places % 1).reshape(-1, *[1] * (x.ndim - axis - 1))
    exact = Bounds.exactly(x)
    return exact if problem.alg == "nearest" else exact.widened(0, 8 * ULP * largest)


def _reduced(problem: Problem, x: Array, data: _Data) -> Bounds:
    axes = tuple(axis for axis, dim in enumerate(problem.tensors["dst"].dims) if dim == 1)
    alg, p, epsilon = problem.alg, problem.settings["p"], problem.settings["epsilon"]
    total = functools.partial(np.sum, axis=axes, keepdims=True)
    if alg in ("max", "min", "mul"):
        function: Any = {"max": np.max, "min": np.min, "mul": np.prod}[alg]
        identity = {"max": -np.inf, "min": np.inf, "mul": 1}[alg]
        return Bounds.exactly(function(x, axes, keepdims=True, initial=identity))
    if alg.startswith("norm"):
        powers = total(np.abs(x) ** p)
        powers = np.maximum(powers, epsilon) if alg.endswith("max") else powers + epsilon
        return Bounds.exactly(powers if "power" in alg else powers ** (1 / p)).widened(2 * _SUMMED)
    sizes = total(np.abs(x))
    sums = Bounds.exactly(total(x)).widened(0, _SUMMED * sizes * (sizes > _EXACT_BELOW))
    return sums if alg == "sum" else sums / Bounds.exactly(math.prod(x.shape[a] for a in axes))


def _normalized(problem: Problem, x: Array, data: _Data) -> Bounds:
    """The caller adds the bias."""
    sets, weights = x, data.get("weights", np.ones(1)).astype(np.float64)
    if groups := problem.settings.get("groups"):
        sets = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
        weights = weights.reshape(-1, *[1] * (x.ndim - 2))
    count = sets.shape[-1]
    if "mean" in data:
        mean, variance = data["mean"][..., None], data["variance"][..., None].astype(np.float64)
    else:
        mean = sets.sum(-1, keepdims=True) / count * (problem.alg != "rms")
        variance = ((sets - mean) ** 2).sum(-1, keepdims=True) / count
    y = ((sets - mean) / np.sqrt(variance + problem.settings["epsilon"])).reshape(x.shape)
    return Bounds.exactly(y * weights).widened(_SUMMED, _SUMMED * np.abs(weights))


def _softmax(problem: Problem, x: Array, data: _Data) -> Bounds:
    axis = problem.settings["axis"]
    logs = x - np.logaddexp.reduce(x, axis, keepdims=True, initial=-np.inf)
    slip = _SUMMED + ULP * math.sqrt(x.shape[axis])
    if problem.settings["log"]:
        return Bounds.exactly(logs).widened(4 * ULP, slip)
    return Bounds.exactly(np.exp(logs)).widened(slip)


OPERATIONS: dict[str, Callable[[Problem, Array, _Data], Bounds]] = {
    "pool": _pooled,
    "resampling": _resampled,
    "reduction": _reduced,
    "lnorm": _normalized,
    "gnorm": _normalized,
    "softmax": _softmax,
}
"""Each takes src in float64. The fill gives it integers wherever a plain sum is taken."""
