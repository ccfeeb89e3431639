"""A safetensors file, or a model's folder of them."""

import functools
import json
import re
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from .. import InvalidArguments
from ._act_scales import ActScales
from ._byte_formats import from_mxfp4_experts
from ._checks import Array, mapping, reading, require_name, supported
from ._codes import unpack
from ._keys import MXFP4, refuse_unknown
from ._schemes import Scheme, scheme_of
from ._settings import Settings, check_overrides, find_settings, read_json, required
from ._tensor_file import TensorFile
from ._weights import QuantizedWeights, split_experts

_PACKED_NAME = re.compile(r"(?:(.*)\.)?(?:qweight|weight_packed|weight\.(?:absmax|quant_map))")
_BYTE_TYPES = ("F8_E4M3", "F8_E5M2", "I8", "U8")
_SHARD_NAME = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)", re.IGNORECASE)
_SMALL_FLOATS = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "F4": ml_dtypes.float4_e2m1fn,
}
"""safetensors checks these, but cannot give them to numpy."""


class SafetensorsFiles(TensorFile):
    def __init__(self, path: Path, overrides: Settings) -> None:
        self._folder = path if path.is_dir() else path.parent
        self._overrides = overrides
        self.entries = {}
        index = _index(self._folder) if path.is_dir() or _SHARD_NAME.fullmatch(path.name) else {}
        for file in _shards(path, index) if path.is_dir() else [path]:
            shard = _Shard(file)
            for name in shard.names:
                if name in self.entries:
                    raise InvalidArguments(
                        f"tensor {name!r} is in both {self.entries[name][0].path} and {file}: "
                        "name the file to read"
                    )
                self.entries[name] = shard, name
        self._unread = {
            name.rpartition(".")[0]: f"{name!r} in {file}"
            for name, file in index.items()
            if name not in self.entries
        }
        self.layers, expert_layers = {}, {}
        for name, (shard, _) in self.entries.items():
            if match := _PACKED_NAME.fullmatch(name):
                self.layers[match[1] or ""] = None
            elif name.endswith(".weight") and shard.holds_bytes(name, rank=2):
                self.layers[name.removesuffix(".weight")] = None
            elif name.endswith("_blocks") and shard.holds_bytes(name, rank=4):
                expert_layers[name.removesuffix("_blocks")] = name
        self.expert_layers = expert_layers
        check_overrides(self._folder, overrides)

    def config(self) -> dict[str, Any]:
        return read_json(self._folder / "config.json")

    def decode(self, entry: Any) -> Array:
        shard, name = entry
        array: Array = shard.read(name)
        return array

    def layer(self, name: str) -> QuantizedWeights:
        parts = set(self.parts.get(name, ()))
        if parts - {"bias"} == {"weight"} and name not in self.layers:
            raise InvalidArguments(
                f"it is not quantized: read tensor('{name}.weight'), and give it to quantize()"
            )
        if "weight" not in parts:  # Else it is in another scheme, which the settings will name.
            require_name("quantized layer", name, self.layers)
        parent = name.rpartition(".")[0]
        for module in (name, f"{parent}.act", f"{parent}.gelu_impl"):
            self._require_read(module)
        weights = self._scheme.read(name)
        if self._overrides.get("fold_act_scales", True):
            return self._act_scales.fold(name, weights)
        return weights

    def experts(self, name: str) -> list[QuantizedWeights]:
        settings = find_settings(self._folder, self._overrides)
        supported("for experts, quant_method", required(settings, "quant_method"), ("mxfp4",))
        refuse_unknown(settings, MXFP4)
        self._require_read(name.rpartition(".")[0])
        blocks, scales = self.read(f"{name}_blocks"), self.read(f"{name}_scales")
        weights = from_mxfp4_experts(name, blocks, scales, self.optional(f"{name}_bias"))
        return split_experts(weights, len(blocks))

    def _require_read(self, module: str) -> None:
        if module in self._unread:
            raise InvalidArguments(
                f"the index lists {self._unread[module]}, which was not read: open the folder "
                "with all its shards"
            )

    @functools.cached_property
    def _scheme(self) -> Scheme:
        return scheme_of(self, find_settings(self._folder, self._overrides))

    @functools.cached_property
    def _act_scales(self) -> ActScales:
        return ActScales(self)


class _Shard:
    def __init__(self, path: Path) -> None:
        with reading(path):
            from safetensors import safe_open

            self.path = path.absolute()
            self._handle: Any = safe_open(path, "numpy")
            self.names: list[str] = self._handle.keys()

    def holds_bytes(self, name: str, rank: int) -> bool:
        stored = self._handle.get_slice(name)
        return stored.get_dtype() in _BYTE_TYPES and len(stored.get_shape()) == rank

    def read(self, name: str) -> Array:
        kind = self._handle.get_slice(name).get_dtype()
        if kind not in _SMALL_FLOATS:
            return np.asarray(self._handle.get_tensor(name))
        start, header = self._header
        begin, end = header[name]["data_offsets"]
        array: Array = np.fromfile(self.path, np.uint8, end - begin, offset=start + begin)
        if kind == "F4":
            array = unpack(array, 4)
        return np.asarray(array.view(_SMALL_FLOATS[kind]).reshape(header[name]["shape"]))

    @functools.cached_property
    def _header(self) -> tuple[int, dict[str, Any]]:
        """Where the data starts, and each tensor's place in it."""
        with self.path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            return 8 + length, json.loads(file.read(length))


def _index(folder: Path) -> Settings:
    path = folder / "model.safetensors.index.json"
    index = read_json(path)
    return mapping(f"{path}: weight_map", index.get("weight_map")) if path.exists() else {}


def _shards(folder: Path, index: Settings) -> list[Path]:
    with reading(folder):
        files = {folder / file for file in index.values()} or {
            file for file in folder.glob("[!.]*") if file.suffix.lower() == ".safetensors"
        }
    if not files:
        raise InvalidArguments(
            f"{folder} has no .safetensors file; for a .gguf or .onnx model, name the file"
        )
    if not index:
        _require_all_shards({file.name for file in files}, folder)
    return sorted(files)


def _require_all_shards(names: set[str], folder: Path) -> None:
    """Without an index, the shards' names say how many there are."""
    matches = [match for name in names if (match := _SHARD_NAME.fullmatch(name))]
    for stem, ending, total in {match.group(1, 3, 4) for match in matches}:
        numbers = {int(match[2]) for match in matches if match.group(1, 3) == (stem, ending)}
        if len(numbers) < int(total):
            lost = min(set(range(1, int(total) + 1)) - numbers)
            raise InvalidArguments(f"{folder / f'{stem}{lost:05}{ending}'} is missing")
