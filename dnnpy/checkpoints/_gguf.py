"""GGUF files, and their blocks of 32 weights with the scale inline."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from .. import DType, InvalidArguments, Unimplemented
from ._checks import Array, finite, reading, supported, tensor
from ._tensor_file import TensorFile
from ._weights import QuantizedWeights

_BLOCK = 32
_HEADER_AND_CODE_BYTES = {"Q4_0": (2, 16), "Q4_1": (4, 16), "Q8_0": (2, 32), "MXFP4": (1, 16)}


def from_gguf(data: Array, tensor_type: Any, *, bias: Array | None = None) -> QuantizedWeights:
    """The bytes of a GGUF matrix, a row for each output. `tensor_type` is a name or gguf's enum."""
    kind = supported(
        "tensor_type", getattr(tensor_type, "name", tensor_type), _HEADER_AND_CODE_BYTES
    )
    header_bytes, code_bytes = _HEADER_AND_CODE_BYTES[kind]
    block_bytes = header_bytes + code_bytes
    data = tensor("data", data, (np.uint8,), ("OC", f"IC/{_BLOCK}*{block_bytes}"))
    if data.shape[1] % block_bytes:
        raise InvalidArguments(
            f"data has rows of {data.shape[1]} bytes, but {kind} has blocks of {block_bytes}"
        )
    blocks = data.reshape(len(data), -1, block_bytes)
    header, codes = blocks[..., :header_bytes].copy(), blocks[..., header_bytes:]
    if kind != "Q8_0":
        codes = np.concatenate((codes & 15, codes >> 4), axis=2)
    scales = header.view(DType.e8m0.numpy if kind == "MXFP4" else "<f2")[..., 0]
    zeros = None
    match kind:
        case "Q4_0":
            values = (codes.view(np.int8) - 8).astype(DType.s4.numpy)
        case "Q4_1":
            values, scales, zeros = _offsets_as_zero_points(codes, header.view("<f2"))
        case "Q8_0":
            values = codes.astype(np.int8)
        case _:
            values = codes.view(DType.f4_e2m1.numpy)
    values = values.reshape(len(data), -1)
    return QuantizedWeights(values, scales, zeros, group_size=_BLOCK, bias=bias)


def _offsets_as_zero_points(codes: Array, header: Array) -> tuple[Array, Array, Array]:
    """`d * q + m` is `d * (q + m / d)`. Where d is 0, it is `m * (1 - 0)`."""
    steps, offsets = finite("d", header[..., 0]), finite("m", header[..., 1])
    constant = steps == 0
    zeros = -offsets.astype(np.float32) / np.where(constant, 1, steps)
    codes[constant], zeros[constant] = 1, 0
    return codes.view(DType.u4.numpy), np.where(constant, offsets, steps), zeros


class GgufFile(TensorFile):
    def __init__(self, path: Path) -> None:
        self._path = path
        with reading(path):
            self._reader = _open(path)
        if self._reader.endianess.name != "LITTLE":
            raise Unimplemented(f"{path} is big-endian, which is not supported")
        self.entries = {entry.name: entry for entry in self._reader.tensors}
        self.layers = tuple(
            name.removesuffix(".weight")
            for name, entry in self.entries.items()
            if name.endswith(".weight") and entry.tensor_type.name in _HEADER_AND_CODE_BYTES
        )

    @functools.cached_property
    def _metadata(self) -> dict[str, Any]:
        with reading(self._path):
            return {name: field.contents() for name, field in self._reader.fields.items()}

    def config(self) -> dict[str, Any]:
        return self._metadata

    def _read(self, entry: Any) -> Array:
        import gguf

        if entry.tensor_type.name == "BF16":
            return np.array(entry.data).view(DType.bf16.numpy)
        if entry.data.dtype == np.uint8:
            with np.errstate(all="ignore"):
                return np.asarray(gguf.dequantize(entry.data, entry.tensor_type))
        return np.array(entry.data)

    def layer(self, name: str) -> QuantizedWeights:
        entry = self.entry(f"{name}.weight")
        if entry.tensor_type.name not in _HEADER_AND_CODE_BYTES:
            raise Unimplemented(
                f"it is stored as {entry.tensor_type.name}, not as one of "
                f"{', '.join(_HEADER_AND_CODE_BYTES)}: tensor('{name}.weight') gives its floats, "
                "for quantize()"
            )
        return from_gguf(entry.data, entry.tensor_type, bias=self.optional(f"{name}.bias"))


def _open(path: Path) -> Any:
    import gguf

    class Reader(gguf.GGUFReader):  # type: ignore[misc]
        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            # gguf reads on past the end, and a damaged count keeps it there until memory runs out.
            if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
                raise EOFError(f"it ends at byte {len(self.data)}, before its contents do")
            return super()._get(offset, dtype, count, override_order)

    with np.errstate(over="raise"):
        return Reader(path)
