"""The start of a GGUF file: its metadata, and where its tensors lie.

The gguf package's reader makes arrays for each string, which takes seconds for a vocabulary.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import Unimplemented
from ._checks import Array, count, reading

_NUMBER_FORMATS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_PLAIN_TYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}
_PLAIN_TYPES |= {f"I{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)}


class GgufTensor(NamedTuple):
    name: str
    tensor_type: Any
    """From gguf's enum."""
    data: Array
    """Mapped from the file: numbers if numpy has their type, else each row's bytes."""


class GgufHeader:
    def __init__(self, path: Path) -> None:
        with reading(path):
            import gguf

            with path.open("rb") as file:
                self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._position = 0
            if self._take(4) != b"GGUF":
                raise ValueError("it does not begin with GGUF")
            if (version := self._number("I")) >> 16:
                raise Unimplemented(f"{path} is big-endian, which is not supported")
            if version not in (2, 3):
                raise ValueError(f"its version is {version}, not 2 or 3")
            tensors, keys = self._numbers("Q", 2)
            self.metadata: dict[str, Any] = {
                "GGUF.version": version,
                "GGUF.tensor_count": tensors,
                "GGUF.kv_count": keys,
            }
            for _ in range(keys):
                if (key := self._string()) in self.metadata:
                    raise ValueError(f"it has the key {key!r} twice")
                self.metadata[key] = self._value(self._number("I"))
            table = [self._tensor_info() for _ in range(tensors)]
        alignment = count(f"{path}: general.alignment", self.metadata.get("general.alignment", 32))
        start = self._position + -self._position % alignment
        self.tensors = []
        for name, dims, type_number, offset in table:
            with reading(f"tensor {name!r} of {path}"):
                if offset % alignment:
                    raise ValueError(f"its offset, {offset}, is not a multiple of {alignment}")
                kind = gguf.GGMLQuantizationType(type_number)
                data = self._data(start + offset, dims, kind.name, *gguf.GGML_QUANT_SIZES[kind])
                self.tensors.append(GgufTensor(name, kind, data))

    def _take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        self._require(self._position)
        return self._bytes[start : self._position]

    def _require(self, end: int) -> None:
        if end > len(self._bytes):
            raise EOFError(f"it ends at byte {len(self._bytes)}, before its contents do")

    def _numbers(self, format: str, length: int) -> list[Any]:
        data = self._take(length * struct.calcsize(f"<{format}"))
        return list(struct.unpack(f"<{length}{format}", data))

    def _number(self, format: str) -> Any:
        return self._numbers(format, 1)[0]

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind in _NUMBER_FORMATS:
            return self._number(_NUMBER_FORMATS[kind])
        if kind != _ARRAY:
            raise ValueError(f"its metadata has a value of the unknown type {kind}")
        kind, length = self._number("I"), self._number("Q")
        if kind in _NUMBER_FORMATS:
            return self._numbers(_NUMBER_FORMATS[kind], length)
        return [self._value(kind) for _ in range(length)]

    def _tensor_info(self) -> tuple[str, list[int], int, int]:
        """Its name, its dims in numpy's order, its type and its offset."""
        name, dims = self._string(), self._numbers("Q", self._number("I"))
        return name, dims[::-1], self._number("I"), self._number("Q")

    def _data(self, start: int, dims: list[int], kind: str, block: int, block_bytes: int) -> Array:
        if kind not in _PLAIN_TYPES:
            *rows, columns = dims or [1]
            if columns % block:
                raise ValueError(f"its rows of {columns} are not whole {kind} blocks of {block}")
            dims = [*rows, columns // block * block_bytes]
        dtype = np.dtype(_PLAIN_TYPES.get(kind, "u1"))
        self._require(start + math.prod(dims) * dtype.itemsize)
        return np.frombuffer(self._bytes, dtype, math.prod(dims), start).reshape(dims)
