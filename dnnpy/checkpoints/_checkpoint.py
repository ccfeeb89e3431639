"""A checkpoint on disk."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .. import Error, InvalidArguments
from ._checks import Array, mapping, reading, require_name
from ._gguf_file import GgufFiles
from ._onnx_file import OnnxFile
from ._safetensors import SafetensorsFiles
from ._tensor_file import TensorFile
from ._weights import QuantizedWeights


class _Names(tuple[str, ...]):
    """A tuple whose `in` takes constant time, as loaders ask it once for each layer."""

    @functools.cached_property
    def _members(self) -> frozenset[str]:
        return frozenset(self)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._members

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


class Checkpoint:
    """A .safetensors, .gguf or .onnx file, or a model's folder of safetensors shards.

    `quantization_config` adds to or corrects the settings found beside safetensors files. For
    GGUF it takes {"interleaved_rope": True}, which keeps the q and k rows in the file's order,
    and {"transformers_names": True}, which names the tensors as transformers does.
    """

    def __init__(
        self, path: str | os.PathLike[str], quantization_config: Mapping[str, Any] | None = None
    ) -> None:
        with reading(f"path={path!r}"):
            self._path = path = Path(path).expanduser()
            if not path.exists():
                raise InvalidArguments(f"there is no file or folder {path}")
            is_folder = path.is_dir()
        overrides = {} if quantization_config is None else quantization_config
        overrides = dict(mapping("quantization_config", overrides))
        suffix = path.suffix.lower()
        self._file: TensorFile
        if is_folder or suffix == ".safetensors":
            self._file = SafetensorsFiles(path, overrides)
        elif suffix == ".gguf":
            self._file = GgufFiles(path, overrides)
        elif suffix != ".onnx":
            raise InvalidArguments(
                f"{path} must be a folder, or a .safetensors, .gguf or .onnx file"
            )
        elif overrides:
            raise InvalidArguments(f"quantization_config is for safetensors, not for {path}")
        else:
            self._file = OnnxFile(path)
        self._names, self._layers = _Names(self._file.entries), _Names(self._file.layers)

    @property
    def config(self) -> dict[str, Any]:
        """The config.json beside safetensors files, or a GGUF or ONNX file's metadata."""
        return self._file.config()

    @property
    def names(self) -> tuple[str, ...]:
        """The names that `tensor` takes."""
        return self._names

    @property
    def layers(self) -> tuple[str, ...]:
        """The names that `layer` takes."""
        return self._layers

    @property
    def expert_layers(self) -> tuple[str, ...]:
        """The names that `experts` takes."""
        return tuple(self._file.expert_layers)

    def tensor(self, name: str) -> Array:
        """A tensor in its stored type, bfloat16 included. GGUF's block types come as float32."""
        try:
            return self._file.read(name)
        except Error as error:
            raise type(error)(f"{self._path}: {error}") from error.__cause__

    def layer(self, name: str) -> QuantizedWeights:
        """A quantized layer, with its bias."""
        with self._naming_layer(name):
            if name in self._file.expert_layers:
                raise InvalidArguments(f"it has a matrix for each expert: read experts({name!r})")
            return self._file.layer(name)

    def experts(self, name: str) -> list[QuantizedWeights]:
        """Each expert's layer, where one quantized tensor holds them all."""
        with self._naming_layer(name):
            require_name("quantized tensor of experts", name, self._file.expert_layers)
            return self._file.experts(name)

    @contextlib.contextmanager
    def _naming_layer(self, name: str) -> Iterator[None]:
        try:
            if not isinstance(name, str):
                raise InvalidArguments(f"name must be a string, not {type(name).__name__}")
            yield
        except Error as error:
            raise type(error)(f"{self._path}, layer {name!r}: {error}") from error.__cause__

    def __repr__(self) -> str:
        return f"<Checkpoint {self._path}: {len(self.names)} tensors>"
