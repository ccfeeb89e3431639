"""Arithmetic on extents and strides that may be unknown until execution."""

import math
import operator
from collections.abc import Iterable
from typing import Any, Final

from .errors import InvalidArguments


class _Runtime(int):
    def __repr__(self) -> str:
        return "RUNTIME"


RUNTIME: Final[int] = _Runtime(-(2**63))
"""Marks an extent or a stride that is given at execution."""

Dims = tuple[int, ...]


def product(factors: Iterable[int]) -> int:
    values = tuple(factors)
    result = math.prod(values)
    return RUNTIME if result and RUNTIME in values else result


def known_count(dims: Iterable[int]) -> int:
    """The product of the extents that are not RUNTIME."""
    return math.prod(extent for extent in dims if extent != RUNTIME)


def ceil_div(extent: int, divisor: int) -> int:
    return RUNTIME if extent == RUNTIME else -(-extent // divisor)


def round_up(extent: int, multiple: int) -> int:
    return product((ceil_div(extent, multiple), multiple))


def is_multiple(extent: int, divisor: int) -> bool:
    """Whether `extent` is known to be a multiple of `divisor`."""
    return divisor == 1 or (extent != RUNTIME and extent % divisor == 0)


def format_dims(dims: Iterable[int]) -> str:
    return "x".join("*" if extent == RUNTIME else str(extent) for extent in dims)


def as_integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidArguments(f"{name}={value!r} must be an integer") from None


def as_integers(name: str, values: Any) -> Dims:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise InvalidArguments(f"{name}={values!r} must be a sequence of integers") from None


def as_extents(name: str, values: Any) -> Dims:
    extents = as_integers(name, values)
    if min(extents, default=0) >= 0:
        return extents
    if any(extent < 0 and extent != RUNTIME for extent in extents):
        raise InvalidArguments(f"{name}={extents}: each must be at least 0, or dnnpy.RUNTIME")
    return tuple(RUNTIME if extent < 0 else extent for extent in extents)
