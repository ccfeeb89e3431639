"""The number formats, and rounding to them, written apart from the library's own conversions."""

from collections.abc import Callable
from typing import Any

import attrs
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@attrs.frozen
class Format:
    storage: np.dtype[Any]
    bits: int
    lowest: float
    highest: float
    integer: bool
    fraction_bits: int = 0
    min_exponent: int = 0


def _floating(storage: Any) -> Format:
    info = ml_dtypes.finfo(storage)
    limits = float(info.min), float(info.max)
    return Format(np.dtype(storage), info.bits, *limits, False, info.nmant, info.minexp)


def _integer(storage: Any) -> Format:
    info = ml_dtypes.iinfo(storage)
    return Format(np.dtype(storage), info.bits, info.min, info.max, True)


FORMATS = {
    "f64": _floating(np.float64),
    "f32": _floating(np.float32),
    "f16": _floating(np.float16),
    "bf16": _floating(ml_dtypes.bfloat16),
    "f8_e5m2": _floating(ml_dtypes.float8_e5m2),
    "f8_e4m3": _floating(ml_dtypes.float8_e4m3fn),
    "f4_e2m1": _floating(ml_dtypes.float4_e2m1fn),
    "e8m0": _floating(ml_dtypes.float8_e8m0fnu),
    "s32": _integer(np.int32),
    "s8": _integer(np.int8),
    "u8": _integer(np.uint8),
    "s4": _integer(ml_dtypes.int4),
    "u4": _integer(ml_dtypes.uint4),
}


def round_to(
    values: Array, dtype: str, direction: Callable[[Array], Array] = np.rint, saturate: bool = False
) -> Array:
    """Round float64 values once. A float that overflows gives an infinity, even in f8_e4m3."""
    form = FORMATS[dtype]
    if form.integer:
        return np.clip(direction(np.nan_to_num(values)), form.lowest, form.highest)
    exponent = np.maximum(np.frexp(values)[1] - 1, form.min_exponent)
    spacing = np.ldexp(1.0, exponent - form.fraction_bits)
    rounded: Array = direction(values / spacing) * spacing
    if saturate or dtype == "f4_e2m1":
        return np.clip(rounded, form.lowest, form.highest)
    return np.where(np.abs(rounded) > form.highest, np.copysign(np.inf, rounded), rounded)


def stored(values: Any, dtype: str) -> Array:
    """The nearest finite values of a type, as an array of that type."""
    rounded = round_to(np.asarray(values, np.float64), dtype, saturate=True)
    return np.asarray(rounded).astype(FORMATS[dtype].storage)


def is_power_of_two(values: Any) -> bool:
    return bool(np.all(np.abs(np.frexp(values)[0]) == 0.5))
