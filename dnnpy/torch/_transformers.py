"""dnnpy as one of transformers' quantizers."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightRenaming, rename_source_key
from transformers.quantizers import (
    AutoHfQuantizer,
    HfQuantizer,
    register_quantization_config,
    register_quantizer,
)
from transformers.utils.quantization_config import QuantizationConfigMixin

from .. import DType, Error, InvalidArguments, Unimplemented
from ..checkpoints import Checkpoint
from ._experts import Experts
from ._formats import whole_groups
from ._linear import Linear
from ._packed_layer import checked_fpmath, set_saves_weight
from ._quantize import checked_type, quantize
from ._replace import by_outputs, find_layers, naming, read_layer, stand_in, without
from ._replace_experts import (
    FUSED,
    experts_stand_in,
    find_experts,
    holder_of,
    placeholder,
    read_experts,
    refuse_unread_codes,
    require_shape,
)
from ._saving import standard_form
from ._weights import FAST_GROUP, FLOATS, Weights

_METHOD = "dnnpy"
_PACKED_NAMES = ("qweight", "weight_packed")
_SCALES_NAMES = ".scales .weight_scale .weight_scale_inv .weight.absmax _scales".split()
_SKIP = ". To keep its floats, name it in DnnpyConfig's skip"


class DnnpyConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """The `quantization_config` of `from_pretrained`. A quantized checkpoint keeps its own types.

    `weights` is the type of layers and experts, and `head` that of the output layer: None keeps its
    floats. `skip` holds shell patterns of other layers that keep theirs. `fpmath` is an Attr's.
    """

    fpmath: str | None = None

    def __init__(
        self,
        weights: str = "u4",
        group_size: int | None = 32,
        *,
        head: str | None = None,
        skip: Sequence[str] = (),
        fpmath: str | None = None,
    ) -> None:
        self.quant_method = _METHOD
        self.fpmath = checked_fpmath(fpmath)
        self.weights = str(checked_type(weights, group_size))
        self.group_size = None if group_size is None else int(group_size)
        self.head = None if head is None else str(checked_type(head, group_size))
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        if not all(isinstance(pattern, str) for pattern in self.skip):
            raise InvalidArguments(f"skip={skip!r} must list patterns of layers' names")

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        settings = {key: value for key, value in config_dict.items() if key != "quant_method"}
        return super().from_dict(settings, *arguments, **options)


class _Quantizer(HfQuantizer):  # type: ignore[misc]
    """Each layer is swapped when the loader has put its weight on its device, and not before.

    So one layer's floats exist at a time, and a layer that the files lack stays trainable.
    """

    is_trainable = is_compileable = True

    def __init__(self, quantization_config: DnnpyConfig, pre_quantized: bool = False) -> None:
        # The loader calls a quantizer for each tensor only if it takes them to be floats.
        super().__init__(quantization_config, pre_quantized=False)
        self._reads_codes = pre_quantized
        self._checkpoint: Checkpoint | None = None
        self._types: dict[str, str] = {}
        """Of the layers to quantize."""
        self._sources: dict[str, str] = {}
        """For the layers that the checkpoint has quantized, their names in it."""
        self._triggers: dict[str, str] = {}
        """For each tensor whose arrival swaps a layer, that layer."""
        self._experts: dict[str, Any] = {}
        """transformers' modules that Experts can stand in for."""
        self._arrived: dict[str, dict[str, Any]] = {}
        """Their parameters, quantized, until the last of a module's comes."""
        self._failure: Error | None = None

    def validate_environment(self, *arguments: Any, device_map: Any = None, **options: Any) -> None:
        if not isinstance(device_map, dict):
            return
        kinds = {
            part: "cuda" if isinstance(device, int) else str(device).partition(":")[0]
            for part, device in device_map.items()
        }
        allowed = "cuda" if "cuda" in kinds.values() else "cpu"
        for layer in self._triggers.values():
            holders = [p for p in kinds if not p or f"{layer}.".startswith(f"{p}.")]
            if holders and (kind := kinds[max(holders, key=len)]) != allowed:
                raise Unimplemented(
                    f"{layer}: device_map puts it on {kind!r}, but dnnpy's layers must be all on "
                    f"'cuda' or all on 'cpu'. Change device_map or max_memory{_SKIP}"
                )

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return param_name in self._triggers

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        layer, _, part = param_name.rpartition(".")
        is_weight = part == "weight" and (layer in self._types or layer in self._sources)
        is_experts = self._triggers.get(param_name) in self._experts and not part.endswith("bias")
        if not (is_weight or is_experts):
            return float(param.element_size())
        config = self.quantization_config
        bits = DType(self._types.get(layer, config.weights)).bits
        size = param.shape[-1] if config.group_size in (None, -1) else config.group_size
        return float(bits / 8 + (2 + bits / 8) / size)

    def get_quantize_ops(self) -> ConversionOps:
        return _Swap(self.swap)

    def update_weight_conversions(self, conversions: list[Any], *others: Any) -> Any:
        """In transformers 5.17, an expert's `.weight` also matches its `.weight_scale`."""
        for each in conversions if self._reads_codes else ():
            if all(re.search(r"experts\..*\.weight$", pattern) for pattern in each.source_patterns):
                each.compiled_sources = re.compile(f"(?:{each.compiled_sources.pattern})$")
        return super().update_weight_conversions(conversions, *others)

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        state, model.config.quantization_config = standard_form(model)
        return state, {}

    def swap(self, model: Any, key: str, tensor: torch.Tensor, missing_keys: set[str]) -> bool:
        """Whether the tensor was taken. An error waits, as the loader would hide its message."""
        if (name := self._triggers.get(key)) is None:
            return False
        missing_keys -= {key, f"{name}.weight"}
        try:
            if self._failure:
                return True
            layer: Linear | Experts | None
            if name in self._experts:
                layer = self._experts_layer(name, key.removeprefix(f"{name}."), tensor)
            else:
                layer = self._layer(name, model.get_submodule(name), tensor)
            if layer:
                set_saves_weight(layer, False)  # accelerate asks for the state many times.
                model.set_submodule(name, layer)
        except Error as error:
            self._failure = error
        return True

    def _layer(self, name: str, module: Any, tensor: torch.Tensor) -> Linear:
        options = {"dtype": module.weight.dtype, "fpmath": self.quantization_config.fpmath}
        if self._checkpoint and name in self._sources:
            with naming(name):
                source = self._sources[name]
                weights, bias = read_layer(module, self._checkpoint, source, tensor.device)
                layer = stand_in(module, weights, bias, **options)
        else:
            with naming(name, _SKIP):
                weights = self._quantized(name, by_outputs(module, tensor))
                layer = stand_in(module, weights, **options)
        if module.bias is not None:  # It may be tied, or still to be loaded.
            layer.bias = module.bias
        return layer

    def _experts_layer(self, name: str, part: str, tensor: torch.Tensor) -> Experts | None:
        """None until all of the module's tensors have come."""
        module = self._experts[name]
        with naming(name, _SKIP * (name in self._types)):
            if self._checkpoint and name in self._sources:
                source = self._sources[name]
                parts = read_experts(module, self._checkpoint, source, tensor.device)
            else:
                require_shape(module, part, tensor.shape)
                parts = self._arrived.setdefault(name, {})
                parts[part] = tensor
                if part in FUSED:
                    floats = tensor.mT if module.is_transposed else tensor
                    weights = self._quantized(name, floats.flatten(0, 1))
                    parts[part] = weights.changed(lambda t: t.unflatten(0, floats.shape[:2]))
                if parts.keys() != module.state_dict().keys():
                    return None
                del self._arrived[name]
            fpmath = self.quantization_config.fpmath
            return experts_stand_in(module, parts, dtype=module.down_proj.dtype, fpmath=fpmath)

    def _quantized(self, name: str, floats: torch.Tensor) -> Weights:
        weights = quantize(floats, self._types[name], self.quantization_config.group_size)
        is_fast = math.gcd(weights.group_size, floats.shape[1]) % FAST_GROUP == 0
        return whole_groups(weights) if is_fast else weights  # As saved, so that it sums alike.

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise Unimplemented(
                "transformers cannot shard dnnpy's layers: load without distributed_config, and "
                "split them with Linear.shard"
            )
        self._experts = find_experts(model)
        layers = find_layers(model) | self._experts
        if self._reads_codes:
            self._plan_reading(model, layers, options["checkpoint_files"])
        self._plan_quantizing(model, layers)
        for name in self._triggers.values():
            if (dtype := next(layers[name].parameters()).dtype) not in FLOATS:
                raise InvalidArguments(
                    f"{name}: its dtype is {dtype}: load the model as one of "
                    f"{', '.join(map(str, FLOATS))}"
                )
        self.validate_environment(device_map=options.get("device_map"))

    def _plan_quantizing(self, model: Any, layers: dict[str, Any]) -> None:
        config, head = self.quantization_config, model.get_output_embeddings()
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        in_fp32 = {
            *(model._keep_in_fp32_modules or ()),
            *(model._keep_in_fp32_modules_strict or ()),
        }
        chosen = without(layers, config.skip)
        if stored := [name for name in self._sources if name not in chosen]:
            raise InvalidArguments(f"{stored[0]}: skip names it, but it is stored quantized")
        if config.head and head not in layers.values():
            raise InvalidArguments(f"head={config.head!r}, but the model has no output layer")
        for name, module in chosen.items():
            parts = module.state_dict() if name in self._experts else ["weight"]
            keys = [f"{name}.{part}" for part in parts]
            is_tied = not tied.isdisjoint(keys)
            if module is head and config.head and is_tied:
                raise InvalidArguments(
                    f"{name}: it shares its weight with the embedding: leave head=None"
                )
            is_sensitive = any(f".{part}." in f".{name}." for part in in_fp32)
            is_left = is_tied or is_sensitive or self._reads_codes
            dtype = config.head if module is head else None if is_left else config.weights
            if dtype and name not in self._sources:
                self._types[name] = dtype
                self._triggers |= dict.fromkeys(keys, name)

    def _plan_reading(self, model: Any, layers: dict[str, Any], files: list[str] | None) -> None:
        if not files or not files[0].endswith(".safetensors"):
            raise Unimplemented("a quantized checkpoint must be in .safetensors files")
        self._checkpoint = checkpoint = Checkpoint(Path(files[0]).parent if files[1:] else files[0])
        refuse_unread_codes(checkpoint)
        if not (checkpoint.layers or checkpoint.expert_layers):
            raise Unimplemented(
                f"{checkpoint} has no layers in a format that dnnpy.checkpoints "
                "reads: load it without DnnpyConfig, or start from the float model"
            )
        state, transforms = model.state_dict(), get_model_conversion_mapping(model)
        renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
        converters = [t for t in transforms if not isinstance(t, WeightRenaming)]
        stored, consumed = set(checkpoint.names), set()

        def renamed(key: str) -> Any:
            return rename_source_key(key, renamings, converters, model.base_model_prefix, state)

        holders: dict[str, str] = {}
        for source in (*checkpoint.layers, *checkpoint.expert_layers):
            if holder := holder_of(source):
                if holder not in holders:
                    holders[holder] = renamed(f"{holder}.down_proj")[0]
                    if (name := holders[holder].removesuffix(".down_proj")) in self._experts:
                        self._plan_experts(model, name, holder, source, stored)
                        consumed |= {holder, name}
                if holder in consumed:
                    continue
            key, converter = renamed(f"{source}.weight")
            if key not in state and holders.get(holder or "") in state:
                key, converter = holders[holder or ""], "experts"
            if key not in state:
                continue  # transformers reports it as unexpected.
            if converter or (name := key.removesuffix(".weight")) not in layers:
                raise Unimplemented(
                    f"{source}: it is stored quantized, but the model keeps it in {key}, which "
                    "is neither an nn.Linear's nor of experts that dnnpy knows: load it without "
                    "DnnpyConfig"
                )
            # An empty parameter has the loader find the layer's device, and count it in its bar.
            part = next((part for part in _PACKED_NAMES if f"{source}.{part}" in stored), "weight")
            if part != "weight":
                empty = torch.nn.Parameter(torch.empty(0, device="meta"))
                layers[name].register_parameter(part, empty)
            self._sources[name], self._triggers[f"{name}.{part}"] = source, name
            model.all_tied_weights_keys.pop(key, None)
            consumed |= {source, name}
        # Checkpoint reads or refuses their other tensors.
        others = rf"(^|\.)({'|'.join(map(re.escape, sorted(consumed)))})\.[\w.]+$"
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, others}

    def _plan_experts(
        self, model: Any, name: str, holder: str, source: str, stored: set[str]
    ) -> None:
        """Without the module's parameters, the loader leaves the codes alone. One that is named
        as a small tensor of the file has it find the device, and count the bytes."""
        key = next((source + end for end in _SCALES_NAMES if source + end in stored), None)
        if key is None:
            raise InvalidArguments(f"{source}: {self._checkpoint} has no scales for it")
        part = key.removeprefix(f"{holder}.")
        model.set_submodule(name, placeholder(self._experts[name], part))
        self._sources[name], self._triggers[f"{name}.{part}"] = holder, name

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        self._checkpoint = None  # Its open files cannot be copied or pickled.
        if self._failure:
            raise self._failure
        for name, parts in self._arrived.items():
            lost = sorted(self._experts[name].state_dict().keys() - parts.keys())
            raise InvalidArguments(f"{name}: the checkpoint lacks its {lost[0]}")
        for name in self._triggers.values():
            layer = model.get_submodule(name)
            if isinstance(layer, Linear | Experts):
                set_saves_weight(layer, True)
                layer.requires_grad_(False)
            elif name in self._sources and name in self._experts:
                raise Unimplemented(f"{name}: transformers renames its quantized tensors")
        self._experts = {}


class _Swap(ConversionOps):  # type: ignore[misc]
    def __init__(self, swap: Any) -> None:
        self._swap = swap

    def convert(
        self, input_dict: dict[str, Any], model: Any, missing_keys: set[str], **options: Any
    ) -> dict[str, Any]:
        """Returns the tensors that the loader must still place."""
        return {
            key: value
            for key, value in input_dict.items()
            if not self._swap(
                model, key, value[0] if isinstance(value, list) else value, missing_keys
            )
        }


def _merge(stored: Any, given: Any, merge: Any = AutoHfQuantizer.merge_quantization_configs) -> Any:
    """transformers refuses to load one method's checkpoint with another's, and has no hook."""
    return given if isinstance(given, DnnpyConfig) else merge(stored, given)


register_quantization_config(_METHOD)(DnnpyConfig)
register_quantizer(_METHOD)(_Quantizer)
AutoHfQuantizer.merge_quantization_configs = staticmethod(_merge)
