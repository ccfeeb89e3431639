"""A checkpoint on disk."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import Error, InvalidArguments
from ._checks import Array, mapping, reading
from ._gguf import GgufFile
from ._onnx import OnnxFile
from ._safetensors import SafetensorsFiles
from ._tensor_file import TensorFile
from ._weights import QuantizedWeights


class Checkpoint:
    """A .safetensors, .gguf or .onnx file, or a model's folder of safetensors shards.

    `quantization_config` adds to or corrects the settings found beside safetensors files.
    """

    def __init__(
        self, path: str | os.PathLike[str], quantization_config: Mapping[str, Any] | None = None
    ) -> None:
        with reading(f"path={path!r}"):
            self._path = path = Path(path).expanduser()
            if not path.exists():
                raise InvalidArguments(f"there is no file or folder {path}")
        suffix = path.suffix.lower()
        self._file: TensorFile
        if path.is_dir() or suffix == ".safetensors":
            overrides = mapping("quantization_config", quantization_config or {})
            self._file = SafetensorsFiles(path, overrides)
        elif suffix not in (".gguf", ".onnx"):
            raise InvalidArguments(
                f"{path} must be a folder, or a .safetensors, .gguf or .onnx file"
            )
        elif quantization_config:
            raise InvalidArguments(f"quantization_config is for safetensors, not for {path}")
        else:
            self._file = GgufFile(path) if suffix == ".gguf" else OnnxFile(path)

    @property
    def config(self) -> dict[str, Any]:
        """The config.json beside safetensors files, or a GGUF or ONNX file's metadata."""
        return self._file.config()

    @property
    def names(self) -> tuple[str, ...]:
        """The names that `tensor` takes."""
        return tuple(self._file.entries)

    @property
    def layers(self) -> tuple[str, ...]:
        """The names that `layer` takes."""
        return self._file.layers

    def tensor(self, name: str) -> Array:
        """A tensor in its stored type, bfloat16 included. GGUF's block types come as float32."""
        try:
            return self._file.read(name)
        except Error as error:
            raise type(error)(f"{self._path}: {error}") from error.__cause__

    def layer(self, name: str) -> QuantizedWeights:
        """A quantized layer, with its bias."""
        try:
            return self._file.layer(name)
        except Error as error:
            raise type(error)(f"{self._path}, layer {name!r}: {error}") from error.__cause__

    def __repr__(self) -> str:
        return f"<Checkpoint {self._path}: {len(self.names)} tensors>"
