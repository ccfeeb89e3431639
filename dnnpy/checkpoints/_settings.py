"""The quantization_config of safetensors files: where it is kept, and which copy counts."""

import json
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .. import InvalidArguments
from ._checks import mapping, reading, require_name
from ._keys import BITSANDBYTES, COMPRESSED_TENSORS, FP8, GPTQ_FAMILY, MXFP4

Settings = Mapping[str, Any]

_SIDE_FILES = {
    "quantization_config.json": "auto-round",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
"""Where the quantizers keep their settings, besides config.json or instead of it."""
_WITHOUT_SIDE_FILES = ("compressed-tensors", "fp8", "mxfp4", "bitsandbytes")
_SPELLINGS = {
    "method": "quant_method",
    "w_bit": "bits",
    "wbits": "bits",
    "act_order": "desc_act",
    "q_group_size": "group_size",
    "checkpoint_format": "format",
}
_FORMATS_CALLED_VERSION = ("gemm", "gemv", "gptq", "marlin", "exllama", "ipex", "llm-awq")
_KNOWN = GPTQ_FAMILY.union(COMPRESSED_TENSORS, FP8, MXFP4, BITSANDBYTES, _SPELLINGS)


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return dict(mapping(str(path), json.loads(path.read_bytes()))) if path.exists() else {}


def check_overrides(folder: Path, overrides: Settings) -> None:
    """A key that no quantizer writes, and that the files lack, is a misspelling."""
    for key in overrides:
        if key not in _KNOWN:
            stored = (settings for settings, _ in _stored(folder))
            require_name("setting in quantization_config", key, _KNOWN.union(*stored))
    if not isinstance(fold := overrides.get("fold_act_scales", True), bool):
        raise InvalidArguments(f"fold_act_scales={fold!r} must be True or False")


def find_settings(folder: Path, overrides: Settings) -> Settings:
    """`overrides` win over config.json, and that over the side files, however each spells a key."""
    corrections = respelled(overrides)
    found: dict[str, Any] = {}
    for stored, method in _stored(folder):
        settings = respelled({k: v for k, v in stored.items() if _usual(k, v) not in corrections})
        if settings.get("quant_method") in _WITHOUT_SIDE_FILES:
            found.clear()  # Any side file is another model's.
        if method:
            found["quant_method"] = method
        old, new = found.get("format"), settings.get("format")
        if old and new and not _same(old, new):
            warnings.warn(
                f"the files in {folder} disagree on the format: {new!r} is used, not {old!r}. "
                "To choose, set checkpoint_format in Checkpoint's quantization_config",
                stacklevel=5,
            )
        # Of equal copies the first stays: config.json is sorted, and patterns match in order.
        found |= {
            key: value
            for key, value in settings.items()
            if key not in found or value not in (None, found[key])
        }
    return found | corrections


def respelled(settings: Settings) -> dict[str, Any]:
    """With one spelling for each key."""
    result: dict[str, Any] = {}
    spelling = {}
    for key, value in settings.items():
        usual = _usual(key, value)
        if result.get(usual) is None:
            result[usual], spelling[usual] = value, key
        elif value is not None and not _same(result[usual], value):
            raise InvalidArguments(
                f"{spelling[usual]}={result[usual]!r} contradicts {key}={value!r}: set the right "
                "one in Checkpoint's quantization_config"
            )
    return result


def required(settings: Settings, key: str) -> Any:
    if key not in settings:
        raise InvalidArguments(
            f"{key} is not set: it belongs in the quantization_config of config.json, or in "
            "Checkpoint's argument of that name"
        )
    return settings[key]


def _stored(folder: Path) -> Iterator[tuple[Settings, str | None]]:
    """Each file's settings, the weakest first, with the quant_method that its name implies."""
    for file, method in _SIDE_FILES.items():
        if side := read_json(folder / file):
            yield side, method
    config = read_json(folder / "config.json")
    settings = config.get("quantization_config") or config.get("compression_config") or {}
    yield mapping("quantization_config", settings), None


def _usual(key: str, value: Any) -> str:
    """`version` is AWQ's word for the format, and other writers' for their own release."""
    if key == "version" and str(value).strip().lower().startswith(_FORMATS_CALLED_VERSION):
        return "format"
    return _SPELLINGS.get(key, key)


def _same(first: Any, second: Any) -> bool:
    return str(first).strip().lower() == str(second).strip().lower()
