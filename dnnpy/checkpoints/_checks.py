"""Checks of the arrays and settings that come from a file."""

import contextlib
import difflib
import numbers
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import DType, Error, InvalidArguments, Unimplemented

Array = NDArray[Any]
FLOATS = tuple(DType(name).numpy for name in ("f32", "f16", "bf16", "f64"))
_FEWEST_AT_ONCE, _MOST_AT_ONCE = 1 << 13, 1 << 19


def tensor(name: str, value: Any, dtypes: Collection[Any], shape: tuple[int | str, ...]) -> Array:
    """`value` as an array. A string in `shape` names an extent that may be anything above 0."""
    if not isinstance(value, np.ndarray):
        raise InvalidArguments(f"{name} must be a numpy array, not {type(value).__name__}")
    if value.dtype not in dtypes:
        allowed = ", ".join(np.dtype(dtype).name for dtype in dtypes)
        raise InvalidArguments(f"{name} has dtype {value.dtype}, but must be one of {allowed}")
    if value.ndim != len(shape) or not all(
        extent > 0 if isinstance(wanted, str) else extent == wanted
        for extent, wanted in zip(value.shape, shape, strict=True)
    ):
        wanted_text = ", ".join(map(str, shape))
        raise InvalidArguments(f"{name} has shape {list(value.shape)}, but needs [{wanted_text}]")
    return np.asarray(value)


def finite(name: str, array: Array) -> Array:
    with np.errstate(invalid="ignore"):
        good = np.isfinite(array)
    if not good.all():
        index = [int(i) for i in np.unravel_index(np.argmin(good), good.shape)]
        raise InvalidArguments(f"{name}{index} is {array[tuple(index)]}, but must be finite")
    return array


def count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise InvalidArguments(f"{name}={value!r} must be a whole number of at least 1")
    return int(value)


def group_length(group_size: Any, features: int) -> int:
    """None and -1 both mean one group per output channel."""
    if group_size is None or (isinstance(group_size, numbers.Integral) and group_size == -1):
        return features
    return min(count("group_size", group_size), features)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def row_slices(rows: int, columns: int) -> Iterator[slice]:
    """A matrix in parts whose temporaries are small beside it. Each starts at a multiple of 8."""
    elements = min(max(rows * columns // 32, _FEWEST_AT_ONCE), _MOST_AT_ONCE)
    step = 8 * max(1, elements // columns // 8)
    return (slice(start, start + step) for start in range(0, rows, step))


def supported(name: str, value: Any, choices: Collection[str]) -> str:
    """`value` in the spelling that `choices` have."""
    for choice in choices:
        if isinstance(value, str) and value.strip().lower() == choice.lower():
            return choice
    raise Unimplemented(f"{name}={value!r} is not supported, only {', '.join(choices)}")


def mapping(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InvalidArguments(f"{name}={value!r} must map names to values")
    return value


def require_name(kind: str, name: object, names: Collection[str]) -> None:
    if not isinstance(name, str) or name not in names:
        nearest = difflib.get_close_matches(str(name), list(map(str, names)), cutoff=0)
        hint = f"; the nearest names are {', '.join(map(repr, nearest))}" if nearest else ""
        raise InvalidArguments(f"there is no {kind} {name!r}{hint}")


@contextlib.contextmanager
def reading(what: object) -> Iterator[None]:
    """Surrounds calls of a file library, which meets damage with exceptions of every kind."""
    try:
        yield
    except Error:
        raise
    except ModuleNotFoundError as error:
        raise Unimplemented(f"to read {what}, run: pip install {error.name}") from error
    except Exception as error:
        raise InvalidArguments(f"cannot read {what}: {error}") from error
