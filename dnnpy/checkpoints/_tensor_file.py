"""What the readers of safetensors, GGUF and ONNX files share."""

import abc
import functools
from collections.abc import Collection, Mapping
from typing import Any

from .. import Unimplemented
from ._checks import Array, reading, require_name
from ._weights import QuantizedWeights


class TensorFile(abc.ABC):
    entries: dict[str, Any]
    """For each tensor's name, the file library's handle."""
    layers: dict[str, Any]
    """For each quantized layer's name, what the reader needs to find it."""
    expert_layers: Mapping[str, Any] = {}
    """Likewise for those that hold a matrix for each expert."""

    @abc.abstractmethod
    def config(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def layer(self, name: str) -> QuantizedWeights: ...

    @abc.abstractmethod
    def decode(self, entry: Any) -> Array: ...

    def experts(self, name: str) -> list[QuantizedWeights]:
        """`name` is one of `expert_layers`."""
        raise NotImplementedError

    def entry(self, name: str) -> Any:
        require_name("tensor", name, self.entries)
        return self.entries[name]

    def read(self, name: str) -> Array:
        with reading(f"tensor {name!r}"):
            return self.decode(self.entry(name))

    def optional(self, name: str) -> Array | None:
        return self.read(name) if name in self.entries else None

    @functools.cached_property
    def parts(self) -> dict[str, list[str]]:
        """The tensors of each module, without its name. A layer owns its submodules' too."""
        parts: dict[str, list[str]] = {}
        for name in self.entries:
            owner = module = name.rpartition(".")[0]
            while owner and owner not in self.layers:
                owner = owner.rpartition(".")[0]
            owner = owner or module
            parts.setdefault(owner, []).append(name.removeprefix(f"{owner}."))
        return parts

    def refuse_other_parts(self, layer: str, known: Collection[str]) -> None:
        for part in self.parts.get(layer, ()):
            if part not in known:
                raise Unimplemented(
                    f"tensor '{layer}.{part}' is not supported, and the layer may be wrong "
                    "without it"
                )
