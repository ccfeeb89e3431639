"""Checks the arguments of a call."""

import functools
import math
import numbers
import struct
from collections.abc import Collection, Mapping
from typing import Any, cast

import numpy as np

from ..._core import host_layout
from ..._core.dtypes import DType
from ..._core.errors import InvalidArguments
from ..._core.memory_desc import MemoryDesc, admits, layout_of, with_dtype
from ..._runtime.engine import backend_of
from ..._runtime.interface import Backend
from ..._runtime.memory import Memory, placement_of
from .call import Slot

_OVERLAP_SEARCH_LIMIT: Any = 100_000
_NEVER_IN_PLACE = ("scratchpad", "dropout_mask", "dst_scales")
_STRUCT_FORMATS = {DType.f32: "<f", DType.s32: "<i", DType.s64: "<q"}


def check_arguments(
    backend: Backend,
    expected: Mapping[str, MemoryDesc],
    outputs: Collection[str],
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
            _check_memory(backend, name, expected[name], value)
            if name in outputs and placement_of(value).buffer.is_read_only:
                raise InvalidArguments(f"{name} is an output, but its buffer is READ_ONLY")
            descs[name] = value.desc
        elif name not in may_be_numbers:
            raise _wrong_type(name, "a dnnpy.Memory", value)
    return descs


def _wrong_type(name: str, wanted: str, value: Any) -> InvalidArguments:
    message = f"{name} must be {wanted}, not {type(value).__name__}"
    if isinstance(value, np.ndarray | list | tuple):
        message += f": pass Memory.from_numpy(engine, array, pd.args[{name!r}])"
    return InvalidArguments(message)


def _check_memory(backend: Backend, name: str, expected: MemoryDesc, memory: Memory) -> None:
    given = memory.desc
    if backend_of(memory.engine).context_id != backend.context_id:
        raise InvalidArguments(f"{name} belongs to another engine's context")
    if name == "scratchpad":
        if given.nbytes < expected.nbytes or not layout_of(given).is_dense:
            raise InvalidArguments(
                f"scratchpad is {given}, but needs {expected.nbytes} dense bytes"
            )
    elif not admits(expected, given):
        if given.dtype != expected.dtype:
            fault = "the types differ"
        elif admits(
            MemoryDesc(expected.dims, "u8", strides=[0] * len(expected.dims)),
            MemoryDesc(given.dims, "u8", strides=[0] * len(given.dims)),
        ):
            fault = "the layouts differ; a reorder converts between them"
        elif len(given.dims) == len(expected.dims):
            fault = "the dims differ"
        elif math.prod(given.dims) == math.prod(expected.dims):
            fault = f"the dims differ; pass memory.view(pd.args[{name!r}])"
        else:
            fault = f"the dims differ; it needs {len(expected.dims)} axes, even those of extent 1"
        raise InvalidArguments(f"{name} is {given}, but the primitive takes {expected}: {fault}")


def number_slot(name: str, dtype: DType, value: Any) -> Slot:
    is_plain = value.__class__ in (int, float)
    if not is_plain:
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value[()]
        if not isinstance(value, numbers.Real | np.generic):
            raise _wrong_type(name, "a dnnpy.Memory or a number", value)
    if name == "dropout_probability" and not 0 <= host_layout.convert(value, DType.f64, name) <= 1:
        raise InvalidArguments(f"dropout_probability={value} must be from 0 to 1")
    if is_plain and dtype in _STRUCT_FORMATS:
        try:
            bits = struct.pack(_STRUCT_FORMATS[dtype], value)
            return (None, int.from_bytes(bits, "little", signed=True))
        except (struct.error, OverflowError):
            pass  # The general way rounds it, or says what is wrong.
    number = cast(float, value)
    if isinstance(number, float | np.generic) and not number:  # The cache takes -0.0 for 0.0.
        return _converted_slot.__wrapped__(name, dtype, number)
    return _converted_slot(name, dtype, number)


@functools.lru_cache(maxsize=4096, typed=True)
def _converted_slot(name: str, dtype: DType, value: Any) -> Slot:
    code = host_layout.as_codes(host_layout.convert([value], dtype, name), dtype)
    return (None, int(code.astype(np.uint64).view(np.int64)[0]))


def check_overlap(
    args: Mapping[str, Any], outputs: Collection[str], in_place: Collection[str]
) -> None:
    """Refuses an output that shares bytes with another argument, unless it is allowed in place."""
    for name in outputs:
        output = args[name]
        for other_name, other in args.items():
            if not isinstance(other, Memory) or other_name == name:
                continue
            if placement_of(other).storage is not placement_of(output).storage:
                continue
            if other_name in in_place and name not in _NEVER_IN_PLACE and _is_same(output, other):
                continue
            if _overlaps(output, other):
                raise InvalidArguments(
                    f"{name} overlaps {other_name} in one buffer, and this primitive cannot work "
                    "in place there"
                )


def _is_same(first: Memory, second: Memory) -> bool:
    """Whether both put every element in the same place."""
    one, other = first.desc, second.desc
    return placement_of(first).nibbles == placement_of(second).nibbles and (
        layout_of(one).key == layout_of(other).key
        or (one.dtype.bits == other.dtype.bits and admits(with_dtype(one, other.dtype), other))
    )


def _overlaps(first: Memory, second: Memory) -> bool:
    (start, end), (other_start, other_end) = (
        placement_of(first).nibbles,
        placement_of(second).nibbles,
    )
    if max(start, other_start) >= min(end, other_end):
        return False
    try:
        return np.shares_memory(_footprint(first), _footprint(second), _OVERLAP_SEARCH_LIMIT)
    except np.exceptions.TooHardError:
        return True


class _Footprint:
    """An array interface with one byte per nibble, at addresses that are never read."""

    def __init__(self, memory: Memory) -> None:
        size = memory.desc.dtype.bits // 4
        digits = [digit for axis in layout_of(memory.desc).axes for digit in axis.digits]
        self.__array_interface__ = {
            "version": 3,
            "typestr": f"|V{size}",
            "data": (4096 + placement_of(memory).nibbles[0], True),
            "shape": tuple(digit.size for digit in digits),
            "strides": tuple(digit.stride * size for digit in digits),
        }


def _footprint(memory: Memory) -> np.ndarray:
    return np.asarray(_Footprint(memory))
