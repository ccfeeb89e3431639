"""Element types: oneDNN's names, their widths and their numpy counterparts."""

import contextlib
import enum
from typing import Any

import ml_dtypes
import numpy as np

from .errors import InvalidArguments


class DType(enum.StrEnum):
    """An element type. Each member equals its oneDNN name: `DType.f16 == "f16"`."""

    bits: int
    numpy: np.dtype[Any]
    is_integer: bool

    def __new__(cls, name: str, bits: int = 0, scalar: Any = None) -> "DType":
        member = str.__new__(cls, name)
        member._value_ = name
        member.bits = bits
        member.numpy = np.dtype(scalar)
        member.is_integer = name[0] in "su"
        return member

    f64 = "f64", 64, np.float64
    f32 = "f32", 32, np.float32
    f16 = "f16", 16, np.float16
    bf16 = "bf16", 16, ml_dtypes.bfloat16
    f8_e5m2 = "f8_e5m2", 8, ml_dtypes.float8_e5m2
    f8_e4m3 = "f8_e4m3", 8, ml_dtypes.float8_e4m3fn
    f4_e2m1 = "f4_e2m1", 4, ml_dtypes.float4_e2m1fn
    e8m0 = "e8m0", 8, ml_dtypes.float8_e8m0fnu
    s64 = "s64", 64, np.int64
    s32 = "s32", 32, np.int32
    s8 = "s8", 8, np.int8
    u8 = "u8", 8, np.uint8
    s4 = "s4", 4, ml_dtypes.int4
    u4 = "u4", 4, ml_dtypes.uint4

    def __repr__(self) -> str:
        return repr(self.value)


_BY_NAME = {member.value: member for member in DType}
_BY_NUMPY = {member.numpy: member for member in DType}


def as_dtype(value: Any) -> DType:
    """Takes a oneDNN name, or a numpy or ml_dtypes type."""
    found = None
    if isinstance(value, str):
        # Never through np.dtype, which reads "f16" as 16 bytes and "u8" as 8.
        found = _BY_NAME.get(value.lower()) or next(
            (member for member in DType if member.numpy.name == value.lower()), None
        )
    elif isinstance(value, (type, np.dtype)):
        with contextlib.suppress(TypeError):  # An abstract type, such as np.floating.
            found = _BY_NUMPY.get(np.dtype(value).newbyteorder("="))
    if found is None:
        raise InvalidArguments(f"dtype={value!r} is not one of {', '.join(DType)}")
    return found


def byte_count(dtype: DType, elements: int) -> int:
    return (elements * dtype.bits + 7) // 8


def largest(dtype: DType) -> float:
    info = ml_dtypes.iinfo if dtype.is_integer else ml_dtypes.finfo
    return float(info(dtype.numpy).max)
