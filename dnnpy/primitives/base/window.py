"""Checks the options that describe a sliding window."""

from collections.abc import Sequence
from typing import Any

from ..._codegen.problem import MAX_INDEX
from ..._codegen.window import Window
from ..._core.errors import InvalidArguments
from ..._core.extents import Dims, as_integer


def window_of(rank: int, kernel: Any, strides: Any, padding: Any, dilation: Any) -> Window:
    """Each is a number, or has an entry for each of `rank` spatial axes."""
    sides = [
        _per_axis("an entry of padding", pair, 2) for pair in _entries("padding", padding, rank)
    ]
    window = Window(
        _per_axis("kernel", kernel, rank),
        _per_axis("strides", strides, rank),
        tuple(before for before, _ in sides),
        tuple(after for _, after in sides),
        _per_axis("dilation", dilation, rank),
    )
    for name in ("kernel", "strides", "dilation"):
        if min(values := getattr(window, name)) < 1:
            raise InvalidArguments(f"{name}={values} must be at least 1")
    for (before, after), stride in zip(sides, window.strides, strict=True):
        if before < 0 or after < -stride:
            raise InvalidArguments(
                f"padding=({before}, {after}): it must be at least 0 before, and may leave at most "
                f"a stride of {stride} unread after"
            )
    return window


def _entries(name: str, given: Any, count: int) -> Sequence[Any]:
    if not isinstance(given, Sequence) or isinstance(given, str | bytes):
        return [given] * count
    if len(given) != count:
        raise InvalidArguments(f"{name}={given!r} must be one number, or have {count} entries")
    return given


def _per_axis(name: str, given: Any, count: int) -> Dims:
    values = tuple(as_integer(name, entry) for entry in _entries(name, given, count))
    if max(map(abs, values)) > MAX_INDEX:
        raise InvalidArguments(f"{name}={given!r} must be below 2^31")
    return values
