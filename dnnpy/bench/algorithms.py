"""The eltwise and binary algorithms in float64, each with the error that f32 may add."""

import math
from collections.abc import Callable

import numpy as np

from .bounds import Bounds
from .formats import Array

TWIN_SUFFIX = "_use_dst_for_bwd"
TWINS = ("relu", "elu", "tanh", "sqrt", "logistic", "exp", "clip_v2")
_RELATIVE = 8e-6
_ABSOLUTE = 4e-6  # for the functions whose usual formula cancels
_CUBIC = 0.044715
_GELU_SLOPE = math.sqrt(2 / math.pi)

_Formula = Callable[[Array, float, float], Array]


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _softplus(x: Array) -> Array:
    return np.asarray(np.logaddexp(0, x))


def _normal_cdf(x: Array) -> Array:
    return np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2  # type: ignore[no-any-return]


def _gelu_gate(x: Array) -> Array:
    return _sigmoid(2 * _GELU_SLOPE * (x + _CUBIC * x**3))


def _mish_gate(x: Array) -> Array:
    return np.asarray(np.tanh(_softplus(x)))


_ROUNDED_ONCE: dict[str, _Formula] = {
    "relu": lambda x, a, b: np.where(x > 0, x, a * x),
    "abs": lambda x, a, b: np.abs(x),
    "square": lambda x, a, b: x * x,
    "round": lambda x, a, b: np.rint(x),
    "clip": lambda x, a, b: np.clip(x, a, b),
    "clip_v2": lambda x, a, b: np.clip(x, a, b),
}
_APPROXIMATE: dict[str, _Formula] = {
    "sqrt": lambda x, a, b: np.sqrt(x),
    "exp": lambda x, a, b: np.exp(x),
    "pow": lambda x, a, b: a * np.power(x, b),
}
_CANCELLING: dict[str, _Formula] = {
    "log": lambda x, a, b: np.log(x),
    "tanh": lambda x, a, b: np.tanh(x),
    "elu": lambda x, a, b: np.where(x > 0, x, a * np.expm1(x)),
    "logistic": lambda x, a, b: _sigmoid(x),
    "swish": lambda x, a, b: x * _sigmoid(a * x),
    "soft_relu": lambda x, a, b: _softplus(a * x) / a,
    "gelu_erf": lambda x, a, b: x * _normal_cdf(x),
    "gelu_tanh": lambda x, a, b: x * _gelu_gate(x),
    "mish": lambda x, a, b: x * _mish_gate(x),
}
_RAMPS = ("linear", "hardsigmoid", "hardswish")
ELTWISE = (*_ROUNDED_ONCE, *_APPROXIMATE, *_CANCELLING, *_RAMPS)

_EXACT_SLOPES: dict[str, _Formula] = {
    "relu": lambda x, a, b: np.where(x > 0, 1.0, a),
    "abs": lambda x, a, b: np.sign(x),
    "square": lambda x, a, b: 2 * x,
    "linear": lambda x, a, b: np.full_like(x, a),
    "clip": lambda x, a, b: ((a < x) & (x <= b)) * 1.0,
    "clip_v2": lambda x, a, b: ((a < x) & (x < b)) * 1.0,
}
_SLOPES: dict[str, _Formula] = {
    "sqrt": lambda x, a, b: 0.5 / np.sqrt(x),
    "exp": lambda x, a, b: np.exp(x),
    "pow": lambda x, a, b: a * b * np.power(x, b - 1) if b else np.zeros_like(x),
    "log": lambda x, a, b: 1 / x,
    "tanh": lambda x, a, b: 1 - np.tanh(x) ** 2,
    "elu": lambda x, a, b: np.where(x > 0, 1.0, a * np.exp(x)),
    "logistic": lambda x, a, b: _sigmoid(x) * _sigmoid(-x),
    "swish": lambda x, a, b: _sigmoid(a * x) * (1 + a * x * _sigmoid(-a * x)),
    "soft_relu": lambda x, a, b: _sigmoid(a * x),
    "gelu_erf": lambda x, a, b: _normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
    "gelu_tanh": lambda x, a, b: (
        _gelu_gate(x) * (1 + _gelu_gate(-x) * 2 * _GELU_SLOPE * (x + 3 * _CUBIC * x**3))
    ),
    "mish": lambda x, a, b: _mish_gate(x) + x * _sigmoid(x) * (1 - _mish_gate(x) ** 2),
    # The twins take the forward result.
    "sqrt" + TWIN_SUFFIX: lambda y, a, b: 0.5 / y,
    "exp" + TWIN_SUFFIX: lambda y, a, b: y,
    "tanh" + TWIN_SUFFIX: lambda y, a, b: 1 - y * y,
    "elu" + TWIN_SUFFIX: lambda y, a, b: np.where(y > 0, 1.0, y + a),
    "logistic" + TWIN_SUFFIX: lambda y, a, b: y * (1 - y),
}


def _ramp(x: Bounds, alpha: float, beta: float) -> Bounds:
    return x * Bounds.exactly(alpha) + Bounds.exactly(beta)


def eltwise(alg: str, x: Bounds, alpha: float, beta: float) -> Bounds:
    alg = alg.removesuffix(TWIN_SUFFIX)
    x = x.unless(~(np.isfinite(x.low) & np.isfinite(x.high)))
    if alg == "linear":
        return _ramp(x, alpha, beta)
    if alg in _RAMPS:
        gate = _ramp(x, alpha, beta).map(lambda v: np.clip(v, 0, 1))
        return gate if alg == "hardsigmoid" else x * gate
    if alg == "pow" and beta < 0:  # the sign of a zero decides between the infinities
        x = x.unless((x.low <= 0) & (x.high >= 0))
    formula = (_ROUNDED_ONCE | _APPROXIMATE | _CANCELLING)[alg]
    value = x.map(lambda v: formula(v, alpha, beta))
    if alg in _ROUNDED_ONCE:
        return value.in_f32()
    if alg in _APPROXIMATE:
        return value.widened(_RELATIVE)
    return value.widened(_RELATIVE, _ABSOLUTE)


def slope(alg: str, data: Bounds, alpha: float, beta: float) -> Bounds:
    """The derivative at `data`, which for the twins is the forward result."""
    if alg == "hardsigmoid":
        return _ramp(data, alpha, beta).map(lambda v: ((v > 0) & (v < 1)) * alpha)
    if alg == "hardswish":
        ramp = _ramp(data, alpha, beta)
        inner = ramp.map(lambda v: np.where(v <= 0, 0.0, np.where(v >= 1, 1.0, 2 * v - beta)))
        return inner.widened(_RELATIVE, _ABSOLUTE)
    if exact := _EXACT_SLOPES.get(alg.removesuffix(TWIN_SUFFIX)):
        return data.map(lambda v: exact(v, alpha, beta)).in_f32()
    value = data.map(lambda v: _SLOPES[alg](v, alpha, beta))
    return value.widened(2 * _RELATIVE, 2 * _ABSOLUTE)


_ARITHMETIC: dict[str, Callable[[Bounds, Bounds], Bounds]] = {
    "add": Bounds.__add__,
    "sub": Bounds.__sub__,
    "mul": Bounds.__mul__,
    "div": Bounds.__truediv__,
}
_EXTREMES = {"min": np.minimum, "max": np.maximum}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
BINARY = (*_ARITHMETIC, *_EXTREMES, *_COMPARISONS)


def binary(alg: str, left: Bounds, right: Bounds) -> Bounds:
    if alg in _ARITHMETIC:
        return _ARITHMETIC[alg](left, right)
    if alg in _EXTREMES:
        value = left.combine(right, _EXTREMES[alg])
        return value.unless(np.isnan(value.low))
    return left.combine(right, np.subtract).map(lambda gap: _COMPARISONS[alg](gap, 0) * 1.0)
