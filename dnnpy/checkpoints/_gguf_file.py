"""GGUF files, whole or split, as llama.cpp writes them."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .. import DType, InvalidArguments, Unimplemented
from ._act_scales import divide_inputs
from ._checks import FLOATS, Array, count, reading, require_name, supported, tensor
from ._gguf import LAYER_TYPES, from_gguf
from ._gguf_header import GgufHeader, GgufTensor
from ._gguf_names import ARCHITECTURES, transformers_name
from ._layer_weights import parameters_of
from ._tensor_file import TensorFile
from ._weights import QuantizedWeights, split_experts

_OPTIONS = {"interleaved_rope": False, "fold_act_scales": True, "transformers_names": False}
_SPLIT_NAME = re.compile(r"(.*-)\d{5}(-of-\d{5}\.gguf)", re.IGNORECASE)
_Q_OR_K = re.compile(r"blk\.(\d+)\.attn_([qk])(_norm)?\.(?:weight|bias)")
_PERMUTED_ARCHITECTURES = """
    arcee arctic baichuan bailingmoe chameleon deci deepseek granite granitehybrid granitemoe
    internlm2 llada llama llama-embed minicpm mistral3 olmo smollm3 xverse
""".split()
"""llama.cpp's converter interleaves the halves of their q and k heads, to suit its rope."""


class GgufFiles(TensorFile):
    def __init__(self, path: Path, overrides: Mapping[str, Any]) -> None:
        for key, value in overrides.items():
            require_name("GGUF setting in quantization_config", key, _OPTIONS)
            if not isinstance(value, bool):
                raise InvalidArguments(f"{key}={value!r} must be True or False")
        self._path, self._options = path, {**_OPTIONS, **overrides}
        readers = _open_splits(path)
        self._metadata = readers[0].metadata
        self.entries = {entry.name: entry for reader in readers for entry in reader.tensors}
        stored = sum(len(reader.tensors) for reader in readers)
        total = self._metadata.get("split.tensors.count", stored)
        if not len(self.entries) == stored == total:
            raise InvalidArguments(
                f"{path}: split.tensors.count is {total}, but its files hold {stored} tensors "
                f"with {len(self.entries)} names"
            )
        if self._options["transformers_names"]:
            architecture = self._metadata.get("general.architecture")
            supported("with transformers_names, general.architecture", architecture, ARCHITECTURES)
            if self._options["interleaved_rope"]:
                raise InvalidArguments("transformers_names and interleaved_rope exclude each other")
            self.entries = {transformers_name(name): entry for name, entry in self.entries.items()}
        quantized = {
            name.removesuffix(".weight"): entry
            for name, entry in self.entries.items()
            if name.endswith(".weight") and entry.tensor_type.name in LAYER_TYPES
        }
        self.expert_layers = {n: entry for n, entry in quantized.items() if entry.data.ndim == 3}
        self.layers = {n: entry for n, entry in quantized.items() if n not in self.expert_layers}

    def config(self) -> dict[str, Any]:
        return dict(self._metadata)

    def decode(self, entry: GgufTensor) -> Array:
        import gguf

        if entry.tensor_type.name == "BF16":
            array = np.array(entry.data).view(DType.bf16.numpy)
        elif entry.data.dtype == np.uint8:
            with np.errstate(all="ignore"):
                array = np.asarray(gguf.dequantize(entry.data, entry.tensor_type))
        else:
            array = np.array(entry.data)
        self._restore_rows(entry.name, array)
        return array

    def layer(self, name: str) -> QuantizedWeights:
        entry = self.entry(f"{name}.weight")
        self.refuse_other_parts(name, ("weight", "bias", "input_scale"))
        if name not in self.layers:
            raise Unimplemented(
                f"it is stored as {entry.tensor_type.name}, not as one of "
                f"{', '.join(LAYER_TYPES)}: tensor('{name}.weight') gives its floats, "
                "for quantize()"
            )
        weights = from_gguf(entry.data, entry.tensor_type, bias=self.optional(f"{name}.bias"))
        self._restore_rows(entry.name, weights.values, *parameters_of(weights).values())
        if name.endswith(".ffn_down") and self._options["fold_act_scales"]:
            ffn = name.removesuffix("_down")
            for source in (f"{ffn}.act.scales", f"{ffn}.scales"):  # Converters differ in its name.
                if source in self.entries:
                    weights = divide_inputs(weights, source, self.read(source))
        return weights

    def experts(self, name: str) -> list[QuantizedWeights]:
        entry = self.expert_layers[name]
        self.refuse_other_parts(name, ("weight", "bias", "input_scale"))
        data = tensor("data", entry.data, (np.uint8,), ("experts", "OC", "blocks"))
        if (bias := self.optional(f"{name}.bias")) is not None:
            bias = tensor("bias", bias, FLOATS, data.shape[:2]).ravel()
        weights = from_gguf(data.reshape(-1, data.shape[2]), entry.tensor_type, bias=bias)
        return split_experts(weights, len(data))

    def _restore_rows(self, name: str, *arrays: Array) -> None:
        """Puts the rows of q or k back in Hugging Face's order, in place."""
        match = _Q_OR_K.fullmatch(name)
        if not match or self._options["interleaved_rope"]:
            return
        architecture = self._metadata.get("general.architecture")
        block, q_or_k, is_norm = match.groups()
        if architecture not in _PERMUTED_ARCHITECTURES or (is_norm and architecture != "chameleon"):
            return
        key = f"{architecture}.attention.head_count"
        heads = self._metadata.get(key)
        if q_or_k == "k":
            heads = self._metadata.get(f"{key}_kv", heads)
        if heads is None:
            warnings.warn(
                f"{self._path} has no {key}, so the rows of {name} stay permuted for an "
                "interleaved rope",
                stacklevel=4,
            )
            return
        with reading(key):
            heads = count(key, heads[int(block)] if isinstance(heads, list) else heads)
        for array in arrays:
            _deinterleave(name, array.reshape(-1) if is_norm else array, heads)


def _deinterleave(name: str, array: Array, heads: int) -> None:
    if len(array) % (2 * heads):
        raise InvalidArguments(
            f"{name} has {len(array)} rows, which are not pairs in a head_count of {heads}"
        )
    for head in np.split(array, heads):
        head[:] = np.concatenate((head[::2], head[1::2]))


def _open_splits(path: Path) -> list[GgufHeader]:
    """Every file of the model that `path` is part of, in order."""
    given = GgufHeader(path)
    splits = given.metadata.get("split.count")
    if splits in (None, 0, 1):  # A merged file has 0.
        return [given]
    if not (match := _SPLIT_NAME.fullmatch(path.name)):
        raise InvalidArguments(
            f"{path} is one of {splits} files, but the others cannot be found: their names must "
            f"end as in -00001-of-{splits!s:0>5}.gguf"
        )
    readers = []
    for number in range(count("split.count", splits)):
        file = path.with_name(f"{match[1]}{number + 1:05}{match[2]}")
        if not file.exists():
            raise InvalidArguments(f"{file} is missing: the model is split into {splits} files")
        reader = given if file == path else GgufHeader(file)
        found = reader.metadata.get("split.no"), reader.metadata.get("split.count")
        if found != (number, splits):
            raise InvalidArguments(
                f"{file} has split.no and split.count of {found}, but needs {(number, splits)}"
            )
        readers.append(reader)
    return readers
