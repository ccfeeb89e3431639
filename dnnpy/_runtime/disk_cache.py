"""Named entries on disk, which any number of processes share. Losing one only costs time."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    folder = os.environ.get("DNNPY_CACHE_DIR") or platformdirs.user_cache_dir("dnnpy")
    return Path(os.path.expanduser(folder))


def is_on() -> bool:
    return os.environ.get("DNNPY_DISK_CACHE") != "0"


def read(section: str, name: str) -> bytes | None:
    """An entry is a SHA-256 and then the contents. Drivers crash on damaged binaries."""
    if not is_on():
        return None
    try:
        entry = (cache_folder() / section / name).read_bytes()
    except OSError:
        return None
    checksum, contents = entry[:32], entry[32:]
    return contents if hashlib.sha256(contents).digest() == checksum else None


def write(section: str, name: str, contents: bytes) -> None:
    """Renames into place, so that no lock is needed."""
    if not is_on():
        return
    path = cache_folder() / section / name
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, name)
            draft.write_bytes(hashlib.sha256(contents).digest() + contents)
            draft.replace(path)
