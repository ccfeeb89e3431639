"""The tuning file: the tile that the tuner found best for each problem, on one kind of device.

Version 1 is JSON: {"format": 1, "device": name, "tiles": {problem key: [numbers]}}. Kernels ignore
an entry that is not among their candidates, so an old file can only cost speed.
"""

import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

import platformdirs

from .._core.device_facts import DeviceFacts
from .._core.errors import Error, InvalidArguments
from .._core.frozen_map import FrozenMap
from .verbose import warn

FORMAT_VERSION = 1
Tiles = Mapping[str, tuple[int, ...]]


def tuning_path(facts: DeviceFacts) -> Path:
    folder = os.environ.get("DNNPY_TUNING_DIR") or platformdirs.user_data_path("dnnpy") / "tuning"
    return (
        Path(os.path.expanduser(folder))
        / f"{re.sub(r'[^a-z0-9]+', '-', facts.name.lower())}-{facts.compute_units}.json"
    )


def load(facts: DeviceFacts) -> FrozenMap[tuple[int, ...]]:
    """A file that cannot be used is reported, and does not stop the engine."""
    try:
        return FrozenMap(read(tuning_path(facts)))
    except Error as error:
        warn(f"{error}; the built-in tiles are used")
        return FrozenMap()


def read(path: Path) -> Tiles:
    try:
        return _tiles_of(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidArguments(f"cannot use the tuning file {path}: {error}") from None


def _tiles_of(content: object) -> Tiles:
    if not isinstance(content, dict) or "format" not in content:
        raise ValueError('it is not an object with a "format"')
    if content["format"] != FORMAT_VERSION:
        raise ValueError(f"it has format {content['format']!r}; this dnnpy reads {FORMAT_VERSION}")
    if not isinstance(tiles := content.get("tiles"), dict):
        raise ValueError('it has no object "tiles"')
    for key, tile in tiles.items():
        if not (isinstance(tile, list) and all(isinstance(number, int) for number in tile)):
            raise ValueError(f"{key!r} is {tile!r}, not a list of integers")
    return {key: tuple(tile) for key, tile in tiles.items()}


def add(facts: DeviceFacts, tiles: Tiles) -> Path:
    """Keeps the entries already there. A file that cannot be read is never overwritten."""
    path = tuning_path(facts)
    merged = {key: [*map(int, tile)] for key, tile in {**read(path), **tiles}.items()}
    content = {"format": FORMAT_VERSION, "device": facts.name, "tiles": merged}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A temporary file would be private, whatever the umask; one in a temporary folder is not.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_text(json.dumps(content, indent=1, sort_keys=True))
            draft.replace(path)
    except OSError as error:
        raise Error(f"cannot write the tuning file {path}: {error}") from None
    return path
