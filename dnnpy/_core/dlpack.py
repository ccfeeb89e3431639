"""Reads and makes DLPack capsules. Whoever made a capsule frees its tensor, in C."""

import ctypes
import types
from typing import Any, NamedTuple

import numpy as np

from .dtypes import DType
from .errors import InvalidArguments
from .memory_desc import MemoryDesc, layout_of

CPU, CUDA = 1, 2
_PINNED_HOST, _MANAGED = 3, 13
_READ_ONLY = 1
_BOOL = (6, 8)
_CODES = {
    DType.s8: 0, DType.s32: 0, DType.s64: 0, DType.u8: 1, DType.f16: 2, DType.f32: 2, DType.f64: 2,
    DType.bf16: 4, DType.f8_e4m3: 10, DType.f8_e5m2: 12, DType.e8m0: 14,
}  # fmt: skip
_TYPES = {(code, dtype.bits): dtype for dtype, code in _CODES.items()} | {_BOOL: DType.u8}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class NotShareable(InvalidArguments, BufferError):
    """The protocol asks for a BufferError."""


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class Borrowed(NamedTuple):
    desc: MemoryDesc
    address: int
    is_read_only: bool
    capsule: object
    """It stays unconsumed, so that dropping it frees the tensor."""


def device_of(tensor: Any) -> tuple[int, int]:
    if not (hasattr(tensor, "__dlpack__") and hasattr(tensor, "__dlpack_device__")):
        raise InvalidArguments(f"tensor must support DLPack, and {type(tensor).__name__} does not")
    try:
        kind, number = tensor.__dlpack_device__()
    except (BufferError, RuntimeError, ValueError) as error:
        raise NotShareable(f"this {type(tensor).__name__} cannot be shared: {error}") from None
    kind = {_PINNED_HOST: CPU, _MANAGED: CUDA}.get(kind, int(kind))
    return kind, 0 if kind == CPU else int(number)


def device_name(device: tuple[int, int]) -> str:
    kind, number = device
    return {CPU: "the host", CUDA: f"cuda:{number}"}.get(kind, f"DLPack's device type {kind}")


def borrow(tensor: Any, stream: int | None) -> Borrowed:
    """The tensor's owner makes `stream` wait for the work that writes it."""
    try:
        try:
            capsule = tensor.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # The protocol's way to meet an owner from before version 1.
            capsule = tensor.__dlpack__(stream=stream)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise NotShareable(f"this {type(tensor).__name__} cannot be shared: {error}") from None
    found, flags = _contents(capsule)
    dtype = _TYPES.get((found.code, found.bits)) if found.lanes == 1 else None
    if dtype is None:
        raise NotShareable(
            f"tensor has dtype {getattr(tensor, 'dtype', '?')}, not one of {', '.join(_CODES)}. "
            "Share packed values as bytes, and then take a view"
        )
    dims = found.shape[: found.ndim]
    strides = found.strides[: found.ndim] if found.strides and 0 not in dims else None
    if strides:
        strides = [abs(step) if dim == 1 else step for dim, step in zip(dims, strides, strict=True)]
        # CuPy divides a negative step as if it were unsigned.
        if min(strides) < 0 or max(strides) >= 2**60:
            raise NotShareable("tensor runs backwards along an axis: no stride may be negative")
    desc = MemoryDesc(dims, dtype, strides=strides)
    return Borrowed(desc, found.data + found.byte_offset, bool(flags & _READ_ONLY), capsule)


def lend(
    owner: object,
    desc: MemoryDesc,
    address: int,
    device: tuple[int, int],
    is_read_only: bool,
    max_version: tuple[int, int] | None,
) -> Any:
    """A capsule that keeps `owner` alive. numpy makes it, and never reads the address."""
    layout = layout_of(desc)
    if desc.dtype not in _CODES or layout.is_blocked:
        raise NotShareable(
            f"DLPack cannot describe {desc}: share a reorder, or a view of its bytes"
        )
    size = desc.dtype.bits // 8
    interface = {
        "version": 3,
        "typestr": f"=u{size}",
        "data": (address, is_read_only),
        "shape": desc.dims,
        "strides": tuple(stride * size for stride in desc.strides),
    }
    lender = types.SimpleNamespace(owner=owner, __array_interface__=interface)
    capsule = np.asarray(lender).__dlpack__(max_version=max_version)
    tensor, _ = _contents(capsule)
    tensor.code = _CODES[desc.dtype]
    tensor.device_type, tensor.device_id = device
    return capsule


def _contents(capsule: object) -> tuple[_Tensor, int]:
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return _Tensor.from_address(address), 0
    versioned = _Versioned.from_address(address)
    return versioned.tensor, versioned.flags
