"""Safetensors files."""

import json
from pathlib import Path
from typing import Any

from ._checks import Array


class SafetensorsFiles:
    def __init__(self, path: Path) -> None:
        from safetensors import safe_open

        config = (path if path.is_dir() else path.parent) / "config.json"
        self.config = json.loads(config.read_bytes()) if config.exists() else {}
        files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
        opened: list[Any] = [safe_open(file, "numpy") for file in files]
        self.holders = {name: file for file in opened for name in file.keys()}  # noqa: SIM118

    def read(self, name: str) -> Array:
        array: Array = self.holders[name].get_tensor(name)
        return array
