"""Safetensors files, and the quantization_config that says how to read their layers."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import InvalidArguments, Unimplemented
from ._checks import Array, mapping, reading, supported
from ._int32_formats import from_awq, from_compressed_tensors, from_gptq
from ._tensor_file import TensorFile, require_name
from ._weights import QuantizedWeights

_PACKED_NAMES = ("qweight", "weight_packed")
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Where the quantizers keep their settings, besides config.json or instead of it."""

Settings = Mapping[str, Any]


class SafetensorsFiles(TensorFile):
    def __init__(self, path: Path, overrides: Settings) -> None:
        self._folder = path if path.is_dir() else path.parent
        self._overrides = overrides
        self.entries = {}
        for file in _shards(path) if path.is_dir() else [path]:
            with reading(file):
                from safetensors import safe_open

                handle: Any = safe_open(file, "numpy")
            for name in handle.keys():  # noqa: SIM118
                if name in self.entries:
                    raise InvalidArguments(
                        f"tensor {name!r} is in both {self.entries[name][0]} and {file}: name the "
                        "file to read"
                    )
                self.entries[name] = file, handle, name
        parts = (name.rpartition(".") for name in self.entries)
        self.layers = tuple(layer for layer, _, last in parts if last in _PACKED_NAMES)

    def config(self) -> dict[str, Any]:
        return _json(self._folder / "config.json")

    def _read(self, entry: Any) -> Array:
        _, handle, name = entry
        array: Array = handle.get_tensor(name)
        return array

    def layer(self, name: str) -> QuantizedWeights:
        prefix = f"{name}."
        parts = {other.removeprefix(prefix) for other in self.entries if other.startswith(prefix)}
        if parts - {"bias"} == {"weight"}:
            raise InvalidArguments(
                f"it is not quantized: read tensor('{name}.weight'), and give it to quantize()"
            )
        if "weight" not in parts:  # Else it is in another scheme, which the settings will name.
            require_name("quantized layer", name, self.layers)
        settings = self._settings()
        method = supported("quant_method", _required(settings, "quant_method"), _IMPORTERS)
        return _IMPORTERS[method](self, name, settings)

    def _settings(self) -> Settings:
        found: dict[str, Any] = {}
        for file, method in _SIDE_FILES.items():
            if side := _json(self._folder / file):
                found = {"quant_method": method, **side}
        in_config = self.config().get("quantization_config") or {}
        return {**found, **mapping("quantization_config", in_config), **self._overrides}


def _shards(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    with reading(folder):
        if index.exists():
            weight_map = mapping(f"{index}: weight_map", _json(index).get("weight_map"))
            files = {folder / file for file in weight_map.values()}
        else:
            files = {f for f in folder.glob("[!.]*") if f.suffix.lower() == ".safetensors"}
    if not files:
        raise InvalidArguments(
            f"{folder} has no .safetensors file; for a .gguf or .onnx model, name the file"
        )
    return sorted(files)


def _json(path: Path) -> dict[str, Any]:
    with reading(path):
        return dict(mapping(str(path), json.loads(path.read_bytes()))) if path.exists() else {}


def _required(settings: Settings, *spellings: str) -> Any:
    for key in spellings:
        if key in settings:
            return settings[key]
    raise InvalidArguments(
        f"{spellings[0]} is not set: it belongs in the quantization_config of config.json, or in "
        "Checkpoint's argument of that name"
    )


def _gptq(files: TensorFile, name: str, settings: Settings) -> QuantizedWeights:
    default = "marlin" if settings.get("is_marlin_format") else "gptq"
    is_scattered = settings.get("desc_act") and not settings.get("static_groups")
    return from_gptq(
        files.read(f"{name}.qweight"),
        files.read(f"{name}.qzeros"),
        files.read(f"{name}.scales"),
        _read_if(files, f"{name}.g_idx", is_scattered),
        checkpoint_format=settings.get("checkpoint_format") or settings.get("format") or default,
        group_size=_required(settings, "group_size"),
        bits=_required(settings, "bits"),
        sym=bool(settings.get("sym")),
        bias=files.optional(f"{name}.bias"),
    )


def _awq(files: TensorFile, name: str, settings: Settings) -> QuantizedWeights:
    supported("version", settings.get("version") or settings.get("format") or "gemm", ("gemm",))
    if (bits := _required(settings, "bits", "w_bit")) != 4:
        raise Unimplemented(f"bits={bits!r} is not supported for AWQ, only 4")
    return from_awq(
        files.read(f"{name}.qweight"),
        files.read(f"{name}.qzeros"),
        files.read(f"{name}.scales"),
        group_size=_required(settings, "group_size", "q_group_size"),
        bias=files.optional(f"{name}.bias"),
    )


def _compressed_tensors(files: TensorFile, name: str, settings: Settings) -> QuantizedWeights:
    if settings.get("transform_config"):
        raise Unimplemented("transform_config is set, and rotated weights are not supported")
    group = _config_group(name, mapping("config_groups", _required(settings, "config_groups")))
    supported("format", group.get("format") or _required(settings, "format"), ("pack-quantized",))
    scheme = mapping("weights", _required(group, "weights"))
    supported("type", scheme.get("type", "int"), ("int",))
    supported("strategy", scheme.get("strategy") or "group", ("group", "channel", "tensor"))
    return from_compressed_tensors(
        files.read(f"{name}.weight_packed"),
        files.read(f"{name}.weight_scale"),
        files.read(f"{name}.weight_shape"),
        _read_if(files, f"{name}.weight_zero_point", not scheme.get("symmetric", True)),
        _read_if(files, f"{name}.weight_g_idx", scheme.get("actorder") in ("group", True)),
        group_size=scheme.get("group_size"),
        bits=_required(scheme, "num_bits"),
        bias=files.optional(f"{name}.bias"),
    )


def _read_if(files: TensorFile, name: str, is_required: object) -> Array | None:
    return files.read(name) if is_required else files.optional(name)


def _config_group(name: str, groups: Settings) -> Settings:
    """The group that targets the layer: by its name, else by a pattern, else by its class."""
    with reading("the targets of config_groups"):
        targets = {target: group for group in groups.values() for target in group["targets"]}
        patterns = [t for t in sorted(targets) if t.startswith("re:") and re.match(t[3:], name)]
    for target in (name, *patterns, "Linear"):
        if target in targets:
            return mapping("a config group", targets[target])
    raise InvalidArguments(f"none of the targets in config_groups matches it: {list(targets)}")


_IMPORTERS = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed_tensors}
