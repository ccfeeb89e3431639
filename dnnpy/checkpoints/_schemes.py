"""From a quantization_config to each layer's own settings, tensors and importer."""

import re
from collections.abc import Callable
from typing import Any, Protocol

from .. import InvalidArguments, Unimplemented
from ._checks import count, mapping, reading, supported
from ._int32_formats import from_awq, from_compressed_tensors, from_gptq
from ._keys import COMPRESSED_TENSORS, CONFIG_GROUP, GPTQ_FAMILY, WEIGHTS, refuse_unknown
from ._settings import Settings, required, respelled
from ._tensor_file import TensorFile
from ._weights import QuantizedWeights

_METHODS = ("gptq", "awq", "auto-round", "auto_round", "intel/auto-round", "compressed-tensors")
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
    wf wf_unsqueeze_zero wf_unsqueeze_neg_one
""".split()
"""For quantized activations, which stay in floating point here, and a kernel's shift tables."""


class Scheme(Protocol):
    def read(self, name: str) -> QuantizedWeights: ...


def scheme_of(files: TensorFile, settings: Settings) -> Scheme:
    method = supported("quant_method", required(settings, "quant_method"), _METHODS)
    if method == "compressed-tensors":
        return _CompressedTensors(files, settings)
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
        supported("format", format, ("pack-quantized",))
        scheme = mapping("weights", required(group, "weights"))
        supported("type", scheme.get("type", "int"), ("int",))
        supported("strategy", scheme.get("strategy") or "group", ("group", "channel", "tensor"))
        refuse_unknown(group, CONFIG_GROUP, " in config_groups")
        refuse_unknown(scheme, WEIGHTS, " in the weights of config_groups")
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
