"""Tells a caller who passes a descriptor's arguments in oneDNN's order what to write instead."""

import functools
import inspect
import numbers
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

from ..._core.errors import InvalidArguments
from ..._core.memory_desc import MemoryDesc


def explaining_order(init: Callable[..., None]) -> Callable[..., None]:
    """Wraps a descriptor's `__init__`. Nothing is looked at unless it fails."""

    @functools.wraps(init)
    def wrapper(self: Any, /, *args: Any, **options: Any) -> None:
        try:
            init(self, *args, **options)
        except (InvalidArguments, TypeError) as error:
            if type(self).__init__ is not wrapper:  # These are not the caller's own arguments.
                raise
            _, *parameters = inspect.signature(init).parameters.values()
            places = {p.name: p for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD}
            given = dict(zip(places, args, strict=False))
            if len(args) > len(places):
                cause = f"{len(args)} arguments are given by position, but it takes {len(places)}"
            elif twice := [name for name in given if name in options]:
                cause = f"{twice[0]} is given by position and by name"
            elif isinstance(error, InvalidArguments) and _is_out_of_order(places, given):
                cause = str(error)
            else:
                raise
            raise InvalidArguments(
                f"{cause}. If these are in oneDNN's order, write "
                f"{type(self).__name__}({', '.join(places)}){_difference(places)}"
            ) from None

    return wrapper


def _is_out_of_order(places: Mapping[str, inspect.Parameter], given: Mapping[str, Any]) -> bool:
    if not all(_fits(places[name].annotation, value) for name, value in given.items()):
        return True
    prefix = "diff_" if "diff_bias" in given else ""
    bias, dst = given.get(f"{prefix}bias"), given.get(f"{prefix}dst")
    return bias is not None and dst is not None and _fullness(bias) > _fullness(dst)


def _fits(annotation: Any, value: Any) -> bool:
    is_union = isinstance(annotation, types.UnionType)
    kinds = typing.get_args(annotation) if is_union else (annotation,)
    classes = [numbers.Real if k in (int, float) else typing.get_origin(k) or k for k in kinds]
    return any(
        kind is Any or not isinstance(kind, type) or isinstance(value, kind) for kind in classes
    )


def _fullness(desc: MemoryDesc) -> tuple[int, int]:
    """A bias has no more axes than dst, and varies along no more of them."""
    return len(desc.dims), sum(extent != 1 for extent in desc.dims)


def _difference(places: Mapping[str, inspect.Parameter]) -> str:
    for prefix in ("", "diff_"):
        if list(places)[3:5] == [f"{prefix}dst", f"{prefix}bias"]:
            return f": {prefix}bias follows {prefix}dst, and there is no prop_kind or hint"
    return "; there is no prop_kind or hint, and other options go by name"
