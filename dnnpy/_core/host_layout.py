"""Moves values between numpy arrays and the bytes that a descriptor lays out."""

import math
import sys
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .dtypes import DType
from .errors import InvalidArguments
from .memory_desc import MemoryDesc, layout_of

Bytes = NDArray[np.uint8]
Places = NDArray[np.int64] | None
"""Where each element lies, if not where the descriptor says."""


def as_array(values: Any) -> NDArray[Any]:
    try:
        # A Memory has `numpy()` for that, which works on every device and type.
        is_ours = type(values).__module__.startswith("dnnpy.")
        if hasattr(values, "__dlpack__") and not (is_ours or isinstance(values, np.ndarray)):
            return _from_dlpack(values)
        return np.asarray(values)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArguments(f"numpy cannot read this {type(values).__name__}: {error}") from None


def _from_dlpack(tensor: Any) -> NDArray[Any]:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return np.from_dlpack(tensor)
    tensor = tensor.detach().resolve_neg()
    # numpy's DLPack import knows no bfloat16 or float8, so they cross as their bits.
    if extended := getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None):
        bits = getattr(torch, f"int{tensor.itemsize * 8}")
        values: NDArray[Any] = np.from_dlpack(tensor.view(bits)).view(extended)
        return values
    return np.from_dlpack(tensor)


def convert(values: Any, dtype: DType, name: str = "array") -> NDArray[Any]:
    """`values` in `dtype`: floats round to nearest even, and integers must fit exactly."""
    array = np.asarray(values)
    if array.dtype == dtype.numpy:
        return array
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise InvalidArguments(f"{name} has dtype {array.dtype}, which is not a real number type")
    if array.dtype.type.__module__ == ml_dtypes.__name__:
        array = array.astype(np.float32)  # ml_dtypes has no casts among some of its own types
    if dtype.is_integer and array.size:
        info = ml_dtypes.iinfo(dtype.numpy)
        whole = array.dtype.kind != "f" or bool((array == np.rint(array)).all())
        if not (whole and info.min <= array.min().item() and array.max().item() <= info.max):
            flat = array.ravel().astype(np.float64)
            worst = flat[np.argmax((flat != np.rint(flat)) | (flat < info.min) | (flat > info.max))]
            raise InvalidArguments(
                f"{name} holds {worst:.17g}, but {dtype} takes only whole numbers from {info.min} "
                f"to {info.max}"
            )
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(dtype.numpy)


def as_codes(array: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """The bit patterns of an array that is already in `dtype`, as unsigned integers."""
    codes = array.view(_code_type(dtype))
    return codes & np.uint8(15) if dtype.bits == 4 else codes


def row_major_bytes(values: NDArray[Any]) -> Bytes:
    return values.ravel().view(np.uint8)


def scatter(
    values: NDArray[Any], desc: MemoryDesc, raw: Bytes, start: int, places: Places = None
) -> None:
    """Writes `values` and zero padding into `raw`, from element `start`. Gaps are kept."""
    elements = _elements(raw, desc.dtype)
    codes = as_codes(values, desc.dtype)
    for index, axis in enumerate(layout_of(desc).axes):
        if axis.repeats and (codes != codes.take([0], index)).any():
            raise InvalidArguments(f"array varies along axis {index}, whose stride is 0 in {desc}")
    if layout_of(desc).is_padded:
        pads = [(0, axis.padded - axis.extent) for axis in layout_of(desc).axes]
        codes = np.pad(codes, pads)
    if places is not None:
        elements[places] = codes
    elif (window := _window(elements, desc, start)) is not None:
        window[...] = codes.reshape(window.shape)
    else:
        elements[start + element_offsets(desc)] = codes
    if desc.dtype.bits == 4:
        raw[:] = elements[0::2] | elements[1::2] << 4
    if (
        layout_of(desc).overlaps
        and (as_codes(gather(desc, raw, start, places), desc.dtype) != codes).any()
    ):
        raise InvalidArguments(f"array has different values for elements that overlap in {desc}")


def gather(desc: MemoryDesc, raw: Bytes, start: int, places: Places = None) -> NDArray[Any]:
    """The logical values that `desc` addresses in `raw`, from element `start`."""
    elements = _elements(raw, desc.dtype)
    if places is not None:
        codes = elements[places]
    elif (window := _window(elements, desc, start)) is not None:
        codes = window.reshape(desc.padded_dims)
    else:
        codes = elements[start + element_offsets(desc)]
    logical: Any = (..., *(slice(extent) for extent in desc.dims))
    return np.asarray(codes[logical], order="C").view(desc.dtype.numpy)


def _code_type(dtype: DType) -> np.dtype[Any]:
    return np.dtype(f"u{dtype.numpy.itemsize}")


def _elements(raw: Bytes, dtype: DType) -> NDArray[Any]:
    if dtype.bits == 4:
        return np.stack((raw & 15, raw >> 4), axis=1).ravel()
    return raw.view(_code_type(dtype))


def _window(elements: NDArray[Any], desc: MemoryDesc, start: int) -> NDArray[Any] | None:
    """A strided view with one axis per digit; none for a part that ends inside a block."""
    digits = [digit for axis in layout_of(desc).axes for digit in axis.digits]
    if math.prod(size for size, _ in digits) != math.prod(desc.padded_dims):
        return None
    shape = [size for size, _ in digits]
    strides = [stride * elements.itemsize for _, stride in digits]
    return np.lib.stride_tricks.as_strided(elements[start:], shape, strides)


def element_offsets(desc: MemoryDesc) -> NDArray[np.int64]:
    offsets = np.zeros((), np.int64)
    for axis in layout_of(desc).axes:
        index, along = np.arange(axis.padded), np.zeros(axis.padded, np.int64)
        for size, stride in reversed(axis.blocks):
            index, digit = np.divmod(index, size)
            along += digit * stride
        offsets = offsets[..., None] + along + index * axis.stride
    return offsets
