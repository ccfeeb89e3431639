"""Checks the arguments of a call."""

import functools
import numbers
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
import pyopencl as cl

from .. import _host_layout
from .._dtypes import DType
from .._engine import Engine
from .._errors import InvalidArguments
from .._memory import Memory
from .._memory_desc import MemoryDesc

_OVERLAP_SEARCH_LIMIT: Any = 100_000


class Slot(NamedTuple):
    """What a launch needs of an argument. A number has no buffer, and its bits as the base."""

    buffer: cl.Buffer | None
    base: int


def check_arguments(
    engine: Engine,
    expected: Mapping[str, MemoryDesc],
    may_be_numbers: Collection[str],
    args: Mapping[str, Any],
) -> dict[str, MemoryDesc]:
    """Returns the descriptor of each argument as given."""
    missing = [name for name in expected if name not in args]
    unknown = [name for name in args if name not in expected]
    if missing or unknown:
        faults = [f"{name} is missing" for name in missing]
        faults += (f"{name} is unknown" for name in unknown)
        raise InvalidArguments(f"{', '.join(faults)}: this primitive takes {', '.join(expected)}")
    descs = dict(expected)
    for name, value in args.items():
        if isinstance(value, Memory):
            _check_memory(engine, name, expected[name], value)
            descs[name] = value.desc
        elif name not in may_be_numbers:
            raise InvalidArguments(f"{name} must be a dnnpy.Memory, not {type(value).__name__}")
    return descs


def _check_memory(engine: Engine, name: str, expected: MemoryDesc, memory: Memory) -> None:
    given = memory.desc
    if memory.engine._context_id != engine._context_id:
        raise InvalidArguments(f"{name} belongs to another engine's context")
    if name == "scratchpad":
        if given.nbytes < expected.nbytes or not given._is_dense:
            raise InvalidArguments(
                f"scratchpad is {given}, but needs {expected.nbytes} dense bytes"
            )
    elif not expected._admits(given):
        if given.dtype != expected.dtype:
            fault = "the types differ"
        elif MemoryDesc(expected.dims, "u8", strides=[0] * len(expected.dims))._admits(
            MemoryDesc(given.dims, "u8", strides=[0] * len(given.dims))
        ):
            fault = "the layouts differ; a reorder converts between them"
        else:
            fault = "the dims differ"
        raise InvalidArguments(f"{name} is {given}, but the primitive takes {expected}: {fault}")


def number_slot(name: str, dtype: DType, value: Any) -> Slot:
    if not isinstance(value, numbers.Real | np.generic):
        raise InvalidArguments(
            f"{name} must be a dnnpy.Memory or a number, not {type(value).__name__}"
        )
    return _number_slot(name, dtype, cast(float, value))


@functools.lru_cache(maxsize=4096)
def _number_slot(name: str, dtype: DType, value: Any) -> Slot:
    if name == "dropout_probability" and not 0 <= value <= 1:
        raise InvalidArguments(f"dropout_probability={value} must be from 0 to 1")
    code = _host_layout.as_codes(_host_layout.convert([value], dtype, name), dtype)
    return Slot(None, int(code.astype(np.uint64).view(np.int64)[0]))


def check_overlap(
    args: Mapping[str, Any], outputs: Collection[str], in_place: Collection[str]
) -> None:
    """Refuses an output that shares bytes with another argument, unless it is allowed in place."""
    for name in outputs:
        output = args[name]
        for other_name, other in args.items():
            if getattr(other, "_storage", None) is not output._storage or other_name == name:
                continue
            if other_name in in_place and name != "scratchpad" and _is_same_view(output, other):
                continue
            if _overlaps(output, other):
                raise InvalidArguments(
                    f"{name} overlaps {other_name} in one buffer, and this primitive cannot work "
                    "in place there"
                )


def _first_nibble(memory: Memory) -> int:
    return memory._origin * 2 + memory._base * memory.desc.dtype.bits // 4


def _is_same_view(first: Memory, second: Memory) -> bool:
    return (
        _first_nibble(first) == _first_nibble(second)
        and first.desc.dtype.bits == second.desc.dtype.bits
        and first.desc._with_dtype(second.desc.dtype)._admits(second.desc)
    )


def _overlaps(first: Memory, second: Memory) -> bool:
    (start, end), (other_start, other_end) = _nibble_range(first), _nibble_range(second)
    if max(start, other_start) >= min(end, other_end):
        return False
    try:
        return np.shares_memory(_footprint(first), _footprint(second), _OVERLAP_SEARCH_LIMIT)
    except np.exceptions.TooHardError:
        return True


def _nibble_range(memory: Memory) -> tuple[int, int]:
    start = _first_nibble(memory)
    return start, start + memory.desc._span * memory.desc.dtype.bits // 4


class _Footprint:
    """An array interface with one byte per nibble, at addresses that are never read."""

    def __init__(self, memory: Memory) -> None:
        size = memory.desc.dtype.bits // 4
        digits = [digit for axis in memory.desc._axes for digit in axis.digits]
        self.__array_interface__ = {
            "version": 3,
            "typestr": f"|V{size}",
            "data": (4096 + _first_nibble(memory), True),
            "shape": tuple(digit.size for digit in digits),
            "strides": tuple(digit.stride * size for digit in digits),
        }


def _footprint(memory: Memory) -> np.ndarray:
    return np.asarray(_Footprint(memory))
