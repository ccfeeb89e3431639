"""Checks for arguments that take one of a few words, a truth value or a number."""

import numbers
from collections.abc import Collection
from typing import Any

import numpy as np

from .._core.errors import InvalidArguments


def one_of(name: str, value: Any, choices: Collection[str], prefix: str = "") -> str:
    word = value.lower().removeprefix(prefix) if isinstance(value, str) else None
    if word is None or word not in choices:
        raise InvalidArguments(f"{name}={value!r} is not one of {', '.join(choices)}")
    return word


def as_real(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or value != value:
        raise InvalidArguments(f"{name}={value!r} must be a real number")
    try:
        return float(value)
    except OverflowError:
        raise InvalidArguments(f"{name} is beyond the range of f64") from None


def as_flag(name: str, value: Any) -> bool:
    if not (np.isscalar(value) and value in (0, 1)):
        raise InvalidArguments(f"{name}={value!r} must be True or False")
    return bool(value)
