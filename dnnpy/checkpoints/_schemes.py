"""From a quantization_config to each layer's own settings, tensors and importer."""

import re
from collections.abc import Callable
from typing import Any, Protocol

from .. import InvalidArguments, Unimplemented
from ._byte_formats import from_bitsandbytes, from_packed_fp4, from_scaled_bytes
from ._checks import Array, count, mapping, reading, supported
from ._int32_formats import from_awq, from_compressed_tensors, from_gptq
from ._keys import (
    BITSANDBYTES,
    COMPRESSED_TENSORS,
    CONFIG_GROUP,
    FP8,
    GPTQ_FAMILY,
    WEIGHTS,
    refuse_unknown,
)
from ._settings import Settings, required, respelled
from ._tensor_file import TensorFile
from ._weights import QuantizedWeights

_GPTQ_METHODS = ("gptq", "awq", "auto-round", "auto_round", "intel/auto-round")
_FP4_FORMATS = ("nvfp4-pack-quantized", "mxfp4-pack-quantized")
_BYTE_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized")
_AUTO_ROUND_PACKINGS = {
    "auto": "gptq",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "gemm",
    "auto_round:awq": "gemm",
}
_HARMLESS_PARTS = """
    input_scale input_zero_point input_global_scale output_scale output_zero_point k_scale v_scale
    activation_scale
    wf wf_unsqueeze_zero wf_unsqueeze_neg_one
""".split()
"""For quantized activations, which stay in floating point here, and a kernel's shift tables."""


class Scheme(Protocol):
    def read(self, name: str) -> QuantizedWeights: ...


def scheme_of(files: TensorFile, settings: Settings) -> Scheme:
    others: dict[str, Callable[[TensorFile, Settings], Scheme]] = {
        "compressed-tensors": _CompressedTensors,
        "fp8": _Fp8,
        "bitsandbytes": _Bitsandbytes,
    }
    given = required(settings, "quant_method")
    if (method := supported("quant_method", given, (*_GPTQ_METHODS, *others))) in others:
        return others[method](files, settings)
    return _GptqFamily(files, settings, method)


class _GptqFamily:
    """GPTQ, AWQ, and auto-round, which packs as one of them."""

    def __init__(self, files: TensorFile, settings: Settings, method: str) -> None:
        refuse_unknown(settings, GPTQ_FAMILY)
        self._files, self._settings, self._method = files, settings, method
        self._extra = mapping("extra_config", settings.get("extra_config") or {})
        dynamic = mapping("dynamic", settings.get("dynamic") or {})
        with reading("the patterns of dynamic and extra_config"):
            self._dynamic = [
                (key, re.compile(re.sub(r"^[+-]:", "", key)), changes)
                for key, changes in dynamic.items()
            ]
            self._extra_patterns = [
                re.compile(key) for key in self._extra if key not in files.parts
            ]

    def read(self, name: str) -> QuantizedWeights:
        settings = {**self._settings, **self._own_settings(name)}
        supported("data_type", settings.get("data_type") or "int", ("int", "int_sym", "int_asym"))
        words = str(settings.get("pack_dtype") or "int32").removeprefix("torch.")
        supported("pack_dtype", words, ("int32",))
        if settings.get("backend") == "llm-awq":
            raise Unimplemented("backend='llm-awq' has a packing that is not supported")
        format = settings.get("format")
        if self._method == "awq":
            return self._awq(name, settings, format or settings.get("version") or "gemm")
        if self._method == "gptq":
            default = "marlin" if settings.get("is_marlin_format") else "gptq"
            return self._gptq(name, settings, format or default)
        # Early releases kept the packing in `backend`, with a kernel's name after it.
        packing = str(settings.get("packing_format") or settings.get("backend") or "auto")
        packing = re.sub(r":(exllamav2|tritonv2)$", "", packing)
        default = _AUTO_ROUND_PACKINGS[supported("packing_format", packing, _AUTO_ROUND_PACKINGS)]
        return (self._awq if default == "gemm" else self._gptq)(name, settings, format or default)

    def _own_settings(self, name: str) -> Settings:
        """The layer's entry in `extra_config`, else the first pattern that matches it."""
        where, changes = "", {}
        if name in self._extra:
            where, changes = f"extra_config[{name!r}]", self._extra[name]
        elif found := next((entry for entry in self._dynamic if entry[1].match(name)), None):
            key, _, changes = found
            where = f"dynamic[{key!r}]"
            if key.startswith("-:"):
                raise InvalidArguments(f"{where} leaves it in floats, but it is stored quantized")
        elif found_key := next((p.pattern for p in self._extra_patterns if p.search(name)), None):
            where, changes = f"extra_config[{found_key!r}]", self._extra[found_key]
        own = respelled(mapping(where, changes))
        refuse_unknown(own, GPTQ_FAMILY, f" in {where}")
        return {key: value for key, value in own.items() if value is not None}

    def _gptq(self, name: str, settings: Settings, format: Any) -> QuantizedWeights:
        format = supported("checkpoint_format", format, ("gptq", "gptq_v2"))
        is_scattered = bool(settings.get("desc_act") and not settings.get("static_groups"))
        return _load(
            from_gptq,
            self._files,
            name,
            {"qweight": True, "qzeros": True, "scales": True, "g_idx": is_scattered},
            checkpoint_format=format,
            group_size=required(settings, "group_size"),
            bits=required(settings, "bits"),
            sym=bool(settings.get("sym")),
        )

    def _awq(self, name: str, settings: Settings, format: Any) -> QuantizedWeights:
        supported("version", format, ("gemm",))
        if (bits := count("bits", required(settings, "bits"))) != 4:
            raise Unimplemented(f"bits={bits} is not supported for AWQ, only 4")
        is_required = {"qweight": True, "qzeros": True, "scales": True}
        group_size = required(settings, "group_size")
        return _load(from_awq, self._files, name, is_required, group_size=group_size)


class _CompressedTensors:
    def __init__(self, files: TensorFile, settings: Settings) -> None:
        refuse_unknown(settings, COMPRESSED_TENSORS)
        if settings.get("transform_config"):
            raise Unimplemented("transform_config is set, and rotated weights are not supported")
        sparsity = mapping("sparsity_config", settings.get("sparsity_config") or {})
        supported("the format of sparsity_config", sparsity.get("format") or "dense", ("dense",))
        self._files, self._settings = files, settings
        groups = mapping("config_groups", required(settings, "config_groups")).values()
        with reading("the targets of config_groups"):
            self._groups = {target: group for group in groups for target in group["targets"]}
            self._patterns = {
                t: re.compile(t[3:]) for t in sorted(self._groups) if t.startswith("re:")
            }

    def read(self, name: str) -> QuantizedWeights:
        group = self._group(name)
        format = group.get("format") or required(self._settings, "format")
        format = supported("format", format, ("pack-quantized", *_FP4_FORMATS, *_BYTE_FORMATS))
        scheme = mapping("weights", required(group, "weights"))
        refuse_unknown(group, CONFIG_GROUP, " in config_groups")
        known = WEIGHTS | {"block_structure"} if scheme.get("strategy") == "block" else WEIGHTS
        refuse_unknown(scheme, known, " in the weights of config_groups")
        if format in _FP4_FORMATS:
            return self._fp4(name, scheme, is_nvfp4=format.startswith("nvfp4"))
        return (self._bytes if format in _BYTE_FORMATS else self._words)(name, scheme)

    def _fp4(self, name: str, scheme: Settings, is_nvfp4: bool) -> QuantizedWeights:
        parts = ("weight_packed", "weight_scale", *["weight_global_scale"] * is_nvfp4)
        size = required(scheme, "group_size")
        return _load(
            from_packed_fp4, self._files, name, dict.fromkeys(parts, True), group_size=size
        )

    def _bytes(self, name: str, scheme: Settings) -> QuantizedWeights:
        strategies = ("tensor", "channel", "group", "block")
        block: tuple[int, int | None] | None = None
        match supported("strategy", required(scheme, "strategy"), strategies):
            case "channel":
                block = 1, None
            case "group":
                block = 1, count("group_size", required(scheme, "group_size"))
            case "block":
                block = _block("block_structure", required(scheme, "block_structure"))
        is_required = {"weight_zero_point": not scheme.get("symmetric", True)}
        return _load_scaled_bytes(self._files, name, "weight_scale", block, is_required)

    def _words(self, name: str, scheme: Settings) -> QuantizedWeights:
        supported("type", scheme.get("type", "int"), ("int",))
        supported("strategy", scheme.get("strategy") or "group", ("group", "channel", "tensor"))
        is_required = {
            "weight_packed": True,
            "weight_scale": True,
            "weight_shape": True,
            "weight_zero_point": not scheme.get("symmetric", True),
            "weight_g_idx": scheme.get("actorder") in ("group", "dynamic", True),
        }
        settings = {"group_size": scheme.get("group_size"), "bits": required(scheme, "num_bits")}
        return _load(from_compressed_tensors, self._files, name, is_required, **settings)

    def _group(self, name: str) -> Settings:
        """The group that targets the layer: by its name, else by a pattern, else by its class."""
        patterns = [target for target, pattern in self._patterns.items() if pattern.match(name)]
        for target in (name, *patterns, "Linear"):
            if target in self._groups:
                return mapping("a config group", self._groups[target])
        raise InvalidArguments(
            f"none of the targets in config_groups matches it: {list(self._groups)}"
        )


class _Fp8:
    """With a scale for each block, as in DeepSeek-V3 and Qwen3, or for the whole tensor."""

    def __init__(self, files: TensorFile, settings: Settings) -> None:
        refuse_unknown(settings, FP8)
        block = settings.get("weight_block_size")
        self._files = files
        self._block = None if block is None else _block("weight_block_size", block)

    def read(self, name: str) -> QuantizedWeights:
        # Despite their names, both multiply.
        is_plain = f"{name}.weight_scale" in self._files.entries
        scale = "weight_scale" if is_plain else "weight_scale_inv"
        return _load_scaled_bytes(self._files, name, scale, self._block, {})


class _Bitsandbytes:
    def __init__(self, files: TensorFile, settings: Settings) -> None:
        refuse_unknown(settings, BITSANDBYTES)
        kind = supported(
            "bnb_4bit_quant_type", settings.get("bnb_4bit_quant_type", "fp4"), ("nf4", "fp4")
        )
        self._files, self._state = files, f"weight.quant_state.bitsandbytes__{kind}"

    def read(self, name: str) -> QuantizedWeights:
        def importer(**tensors: Array | None) -> QuantizedWeights:
            present = {part: array for part, array in tensors.items() if array is not None}
            return from_bitsandbytes(present, self._state)

        parts = dict.fromkeys(("weight", "weight.absmax", "weight.quant_map", self._state), True)
        parts |= {"weight.nested_absmax": False, "weight.nested_quant_map": False}
        return _load(importer, self._files, name, parts)


def _block(name: str, value: Any) -> tuple[int, int]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise InvalidArguments(f"{name}={value!r} must be two sizes, for outputs and inputs")
    return count(name, value[0]), count(name, value[1])


def _load_scaled_bytes(
    files: TensorFile, name: str, scale: str, block: Any, others: dict[str, bool]
) -> QuantizedWeights:
    def importer(**tensors: Any) -> QuantizedWeights:
        return from_scaled_bytes(scale=tensors.pop(scale), **tensors, scale_name=scale, block=block)

    return _load(importer, files, name, {"weight": True, scale: True, **others})


def _load(
    importer: Callable[..., QuantizedWeights],
    files: TensorFile,
    name: str,
    is_required: dict[str, bool],
    **settings: Any,
) -> QuantizedWeights:
    """Imports these tensors of the layer, and its bias. It must have no other that matters."""
    tensors = {
        part: (files.read if needed else files.optional)(f"{name}.{part}")
        for part, needed in {**is_required, "bias": False}.items()
    }
    weights = importer(**tensors, **settings)
    files.refuse_other_parts(name, (*tensors, *_HARMLESS_PARTS))
    return weights
