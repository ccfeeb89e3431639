"""From BLAS's offsets, leading dimensions and increments to views. Nothing is copied."""

import copy
import math
from typing import Any, TypeAlias

from .. import DType, InvalidArguments, Memory, MemoryDesc, Stream
from ._checks import at_least

Operand: TypeAlias = Any
"""A Memory or a pyopencl array."""

_TYPES = (DType.f32, DType.f16, DType.bf16, DType.f64)


def is_array(operand: Operand) -> bool:
    """Whether it has the pending events of a pyopencl array. `from_array` checks the rest."""
    return isinstance(getattr(operand, "events", None), list)


def matrix(
    stream: Stream, name: str, operand: Operand, dims: tuple[int, int], ld: int | None, offset: int
) -> Memory:
    """Element (i, j) is the operand's element `offset + i * ld + j`, counted row-major."""
    memory, (rows, columns) = _memory(stream, name, operand), dims
    whole, offset = memory.desc.dims, at_least(0, f"{name}_offset", offset)
    width = whole[1] if len(whole) == 2 else None
    if ld is None:
        ld = columns if width is None else width
    if (ld := at_least(0, f"ld{name}", ld)) < columns:
        raise InvalidArguments(
            f"ld{name}={ld} is below the {columns} columns of the {rows} x {columns} matrix in "
            f"{name}, which has dims {whole}"
        )
    _check_reach(name, memory, dims, ld, offset, f"{rows} x {columns} elements with ld{name}={ld}")
    if ld == width and 0 not in dims and offset % ld + columns <= ld:
        return memory.submemory(dims, divmod(offset, ld))
    return _strided(name, memory, dims, ld, offset)


def column(
    stream: Stream, name: str, operand: Operand, length: int, increment: int, offset: int
) -> Memory:
    """Element (i, 0) is the operand's element `offset + i * increment`, counted row-major."""
    memory, offset = _memory(stream, name, operand), at_least(0, f"{name}_offset", offset)
    step = at_least(1, f"inc{name}", increment)
    wanted = f"{length} elements with inc{name}={step}" if length != 1 else "an element"
    _check_reach(name, memory, (length, 1), step, offset, wanted)
    return _strided(name, memory, (length, 1), step, offset)


def transposed(memory: Memory) -> Memory:
    return memory.view(memory.desc.permute((1, 0)))


def _memory(stream: Stream, name: str, operand: Operand) -> Memory:
    if not isinstance(stream, Stream):
        raise InvalidArguments(f"stream must be a dnnpy.Stream, not {type(stream).__name__}")
    if is_array(operand):
        # The device waits for the array's events. from_array would hold up the host for them.
        idle = copy.copy(operand)
        idle.events = []
        try:
            operand = Memory.from_array(idle, stream.engine)
        except InvalidArguments as error:
            raise InvalidArguments(f"{name}: {error}") from None
    if not isinstance(operand, Memory):
        raise InvalidArguments(
            f"{name} must be a dnnpy.Memory or a pyopencl array, not {type(operand).__name__}"
        )
    if operand.desc.dtype not in _TYPES:
        raise InvalidArguments(f"{name} is {operand.desc.dtype}, not one of {', '.join(_TYPES)}")
    if any(map(str.isupper, operand.desc.tag)):
        raise InvalidArguments(f"{name} is {operand.desc}: a BLAS call takes no blocked layout")
    return operand


def _check_reach(
    name: str, memory: Memory, dims: tuple[int, int], ld: int, offset: int, wanted: str
) -> None:
    size, needed = math.prod(memory.desc.dims), offset + (dims[0] - 1) * ld + dims[1]
    if 0 not in dims and needed > size:
        raise InvalidArguments(
            f"{name} has {size} elements, but needs {needed} for {wanted} at {name}_offset={offset}"
        )


def _strided(name: str, memory: Memory, dims: tuple[int, int], ld: int, offset: int) -> Memory:
    desc = memory.desc
    if 0 in dims:
        return memory.view(MemoryDesc(dims, desc.dtype))
    try:
        (step,) = desc.reshape((math.prod(desc.dims),)).strides
    except InvalidArguments:
        raise InvalidArguments(
            f"{name} is {desc}, whose elements are not evenly spaced: only a block of its rows "
            "and columns can serve, as a matrix"
        ) from None
    start = offset * step * desc.dtype.bits // 8
    return memory.view(MemoryDesc(dims, desc.dtype, strides=(ld * step, step)), start)
