"""Checks of the arguments that are plain values."""

import contextlib
import operator
from typing import Any

import numpy as np

from .. import InvalidArguments


def at_least(least: int, name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidArguments(f"{_shown(name, value)} must be an integer") from None
    if not least <= number < 2**63:
        raise InvalidArguments(f"{_shown(name, value)} must be at least {least}, and below 2^63")
    return number


def scalar(name: str, value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        is_text = isinstance(value, str | bytes | bytearray)
        if not is_text and not np.iscomplexobj(value):
            return float(value)
    raise InvalidArguments(f"{_shown(name, value)} must be a real number that a float can hold")


def flag(name: str, value: Any) -> bool:
    """BLAS's own "N" would count as true."""
    if not isinstance(value, bool | np.bool_):
        raise InvalidArguments(f"{_shown(name, value)} must be True or False")
    return bool(value)


def _shown(name: str, value: Any) -> str:
    """A device array in the wrong place would be downloaded to print it, which can fail."""
    if value is None or np.isscalar(value):
        with contextlib.suppress(ValueError):  # Python does not print integers of any size.
            return f"{name}={value!r}"
    return f"{name}, of type {type(value).__name__},"
