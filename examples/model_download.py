"""Fetches a model's files from Hugging Face, each by name: a mirror may not list a repository."""

import json
from collections.abc import Sequence
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


class DownloadError(Exception):
    """A file could not be fetched."""


class NoSuchFile(DownloadError):
    """The server says that the model has no such file, or, offline, the cache does."""


def download(model: str, needed: Sequence[str] = (), optional: Sequence[str] = ()) -> Path:
    """The folder with the model's weights and these files. Once all is there, needs no network."""
    try:
        return fetch_all(model, needed, optional, offline=True)
    except DownloadError:
        return fetch_all(model, needed, optional, offline=False)


def fetch_all(model: str, needed: Sequence[str], optional: Sequence[str], offline: bool) -> Path:
    # Needed files come first, to show a wrong model name, and also last, so that a download that
    # was cut short never looks complete.
    for name in (*needed[:1], *optional, *needed[1:]):
        try:
            fetch(model, name, offline)
        except NoSuchFile:
            if name in needed:
                raise
    try:
        return fetch(model, WEIGHTS, offline).parent
    except NoSuchFile as no_weights:
        try:
            index = fetch(model, INDEX, offline)
        except NoSuchFile:
            raise DownloadError(f"{no_weights}\nIt has no {INDEX} either.") from None
    for shard in shard_names(index):
        fetch(model, shard, offline)
    return index.parent


def shard_names(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DownloadError(f"cannot read the weight_map of {index}: {error!r}") from None


def fetch(model: str, name: str, offline: bool) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(model, name, local_files_only=offline))
    except Exception as error:  # The hub's errors have no common base.
        # A mirror's plain 404, or a bucket's 403, arrives as the cause of a cache miss.
        is_miss = isinstance(error, LocalEntryNotFoundError)
        cause = (error.__cause__ or error) if is_miss else error
        if is_miss and not offline:
            is_absent = getattr(getattr(cause, "response", None), "status_code", 0) in (403, 404)
        else:
            is_absent = isinstance(error, EntryNotFoundError)
        kind = NoSuchFile if is_absent else DownloadError
        raise kind(f"cannot download {name} of {model}: {cause}") from None
