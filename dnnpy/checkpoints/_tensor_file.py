"""What the readers of safetensors, GGUF and ONNX files share."""

import abc
import difflib
from collections.abc import Collection
from typing import Any

from .. import InvalidArguments
from ._checks import Array, reading
from ._weights import QuantizedWeights


class TensorFile(abc.ABC):
    entries: dict[str, Any]
    """For each tensor's name, the file library's handle."""
    layers: tuple[str, ...]

    @abc.abstractmethod
    def config(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def layer(self, name: str) -> QuantizedWeights: ...

    @abc.abstractmethod
    def _read(self, entry: Any) -> Array: ...

    def entry(self, name: str) -> Any:
        require_name("tensor", name, self.entries)
        return self.entries[name]

    def read(self, name: str) -> Array:
        with reading(f"tensor {name!r}"):
            return self._read(self.entry(name))

    def optional(self, name: str) -> Array | None:
        return self.read(name) if name in self.entries else None


def require_name(kind: str, name: str, names: Collection[str]) -> None:
    if not isinstance(name, str) or name not in names:
        nearest = difflib.get_close_matches(str(name), list(map(str, names)), cutoff=0)
        hint = f"; the nearest names are {', '.join(map(repr, nearest))}" if nearest else ""
        raise InvalidArguments(f"there is no {kind} {name!r}{hint}")
