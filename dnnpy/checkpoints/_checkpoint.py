"""A checkpoint on disk."""

import os
from pathlib import Path

from ._checks import Array
from ._safetensors import SafetensorsFiles


class Checkpoint:
    """A model's folder, sharded or not, or one of its files. Tensors are read when asked for."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._files = SafetensorsFiles(Path(path))
        self.config = self._files.config
        self.names = tuple(self._files.holders)

    def tensor(self, name: str) -> Array:
        return self._files.read(name)
