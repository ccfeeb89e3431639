"""GGUF files, whole or split, as llama.cpp writes them."""

import functools
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .. import DType, InvalidArguments, Unimplemented
from ._act_scales import divide_inputs
from ._checks import Array, count, reading, require_name
from ._gguf import LAYER_TYPES, from_gguf
from ._tensor_file import TensorFile
from ._weights import QuantizedWeights

_OPTIONS = {"interleaved_rope": False, "fold_act_scales": True}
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
        self._first = readers[0]
        self.entries = {entry.name: entry for reader in readers for entry in reader.tensors}
        stored = sum(len(reader.tensors) for reader in readers)
        total = _field(self._first, "split.tensors.count", stored)
        if not len(self.entries) == stored == total:
            raise InvalidArguments(
                f"{path}: split.tensors.count is {total}, but its files hold {stored} tensors "
                f"with {len(self.entries)} names"
            )
        self.layers = {
            name.removesuffix(".weight"): entry
            for name, entry in self.entries.items()
            if name.endswith(".weight") and entry.tensor_type.name in LAYER_TYPES
        }

    @functools.cached_property
    def _metadata(self) -> dict[str, Any]:
        with reading(self._path):
            return {name: field.contents() for name, field in self._first.fields.items()}

    def config(self) -> dict[str, Any]:
        return self._metadata

    def decode(self, entry: Any) -> Array:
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
        self._restore_rows(entry.name, weights.values, weights.scales, weights.zero_points)
        if name.endswith(".ffn_down") and self._options["fold_act_scales"]:
            ffn = name.removesuffix("_down")
            for source in (f"{ffn}.act.scales", f"{ffn}.scales"):  # Converters differ in its name.
                if source in self.entries:
                    weights = divide_inputs(weights, source, self.read(source))
        return weights

    def _restore_rows(self, name: str, *arrays: Array | None) -> None:
        """Puts the rows of q or k back in Hugging Face's order, in place."""
        match = _Q_OR_K.fullmatch(name)
        if not match or self._options["interleaved_rope"]:
            return
        architecture = _field(self._first, "general.architecture")
        block, q_or_k, is_norm = match.groups()
        if architecture not in _PERMUTED_ARCHITECTURES or (is_norm and architecture != "chameleon"):
            return
        key = f"{architecture}.attention.head_count"
        heads = _field(self._first, key)
        if q_or_k == "k":
            heads = _field(self._first, f"{key}_kv", heads)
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
            if array is not None:
                _deinterleave(name, array.reshape(-1) if is_norm else array, heads)


def _deinterleave(name: str, array: Array, heads: int) -> None:
    if len(array) % (2 * heads):
        raise InvalidArguments(
            f"{name} has {len(array)} rows, which are not pairs in a head_count of {heads}"
        )
    for head in np.split(array, heads):
        head[:] = np.concatenate((head[::2], head[1::2]))


def _open_splits(path: Path) -> list[Any]:
    """Every file of the model that `path` is part of, in order."""
    given = _open(path)
    splits = _field(given, "split.count")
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
        reader = given if file == path else _open(file)
        found = _field(reader, "split.no"), _field(reader, "split.count")
        if found != (number, splits):
            raise InvalidArguments(
                f"{file} has split.no and split.count of {found}, but needs {(number, splits)}"
            )
        readers.append(reader)
    return readers


def _field(reader: Any, key: str, default: Any = None) -> Any:
    with reading(key):
        return reader.fields[key].contents() if key in reader.fields else default


def _open(path: Path) -> Any:
    with reading(path), np.errstate(over="raise"):
        import gguf

        class Reader(gguf.GGUFReader):  # type: ignore[misc]
            # gguf reads on past the end, and a damaged count keeps it there until memory runs out.
            def _get(
                self, offset: int, dtype: Any, count: int = 1, override_order: Any = None
            ) -> Any:
                if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
                    raise EOFError(f"it ends at byte {len(self.data)}, before its contents do")
                return super()._get(offset, dtype, count, override_order)

        reader = Reader(path)
    if reader.endianess.name != "LITTLE":
        raise Unimplemented(f"{path} is big-endian, which is not supported")
    return reader
