"""The range of values that correct f32 arithmetic may give, carried from step to step.

A step whose result f32 holds exactly adds no width, so most cases end in an exact comparison.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import attrs
import numpy as np

from .formats import FORMATS, Array, is_power_of_two, round_to

ULP = 2.0**-23
_SMALLEST_NORMAL = 2.0**-126  # a device may flush what lies below


@attrs.frozen
class Bounds:
    low: Array
    high: Array
    unspecified: Any = np.False_  # where any result conforms, as in the minimum of a NaN

    @classmethod
    def exactly(cls, values: Any) -> "Bounds":
        array = np.asarray(values).astype(np.float64, copy=False)
        return cls(array, array)

    @classmethod
    def spanning(cls, values: Sequence[Array], unspecified: Any) -> "Bounds":
        if len(values) == 1:
            return cls(values[0], values[0], unspecified)
        low, high = reduce(np.minimum, values), reduce(np.maximum, values)
        partly_nan = np.isnan(low) & ~np.isnan(reduce(np.fmin, values))
        return cls(low, high, unspecified | partly_nan)

    @property
    def ends(self) -> list[Array]:
        return [self.low] if self.low is self.high else [self.low, self.high]

    def unless(self, unspecified: Any) -> "Bounds":
        return Bounds(self.low, self.high, self.unspecified | unspecified)

    def map(self, function: Callable[[Array], Array]) -> "Bounds":
        """Apply a function that is monotonic, over so short a range, on each side of zero."""
        points = self.ends
        if len(points) == 2:
            points.append(np.clip(0.0, self.low, self.high))
        return Bounds.spanning([function(point) for point in points], self.unspecified)

    def combine(self, other: "Bounds", function: Callable[[Array, Array], Array]) -> "Bounds":
        corners = [function(a, b) for a, b in itertools.product(self.ends, other.ends)]
        return Bounds.spanning(corners, self.unspecified | other.unspecified)

    def widened(self, relative: Any, absolute: Any = _SMALLEST_NORMAL) -> "Bounds":
        def moved(end: Array, sign: int) -> Array:
            end = np.where(np.isinf(end), end, end + sign * (relative * np.abs(end) + absolute))
            return np.where(np.abs(end) > FORMATS["f32"].highest, end * np.inf, end)

        return Bounds(moved(self.low, -1), moved(self.high, 1), self.unspecified)

    def in_f32(self) -> "Bounds":
        """Allow for a rounding to f32, or for its absence in a fused operation."""
        inexact = reduce(np.logical_or, [np.abs(e.astype(np.float32) - e) > 0 for e in self.ends])
        return self.widened(inexact * ULP, inexact * _SMALLEST_NORMAL) if inexact.any() else self

    def where(self, condition: Array, other: "Bounds") -> "Bounds":
        low = np.where(condition, self.low, other.low)
        high = np.where(condition, self.high, other.high)
        return Bounds(low, high, np.where(condition, self.unspecified, other.unspecified))

    def __add__(self, other: "Bounds") -> "Bounds":
        return self.combine(other, np.add).in_f32()

    def __sub__(self, other: "Bounds") -> "Bounds":
        return self.combine(other, np.subtract).in_f32()

    def __mul__(self, other: "Bounds") -> "Bounds":
        return self.combine(other, np.multiply).in_f32()

    def __truediv__(self, other: "Bounds") -> "Bounds":
        quotient = self.combine(other, np.divide)
        if other.low is other.high and is_power_of_two(other.low):
            return quotient.in_f32()
        return quotient.widened(4 * ULP)  # OpenCL's 2.5 ulp, or a product with the reciprocal

    def converted(self, dtype: str, stochastic: bool = False) -> "Bounds":
        down, up = (np.floor, np.ceil) if stochastic else (np.rint, np.rint)
        low = round_to(self.low, dtype, down, stochastic)
        if self.low is self.high and not stochastic:
            rounded = Bounds(low, low, self.unspecified)
        else:
            rounded = Bounds(low, round_to(self.high, dtype, up, stochastic), self.unspecified)
        return rounded.unless(np.isnan(low)) if dtype == "f4_e2m1" else rounded  # it has no NaN

    def rejects(self, got: Array, dtype: str) -> Array:
        """Where the values of a tensor of this type lie outside the bounds."""
        may_be_nan = np.isnan(self.low)
        if dtype == "f8_e4m3":  # overflow has nowhere else to go
            may_be_nan = may_be_nan | np.isinf(self.low) | np.isinf(self.high)
        inside = np.where(np.isnan(got), may_be_nan, (self.low <= got) & (got <= self.high))
        return np.asarray(~(inside | self.unspecified))
