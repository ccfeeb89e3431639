"""What Linear and Experts share: frozen weights that are packed, moved, saved and copied."""

import copy
import io
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .. import Attr, DType, Error, InvalidArguments, Stream, Unimplemented
from ..checkpoints import QuantizedWeights
from ._layout import Layout, parse, preferred
from ._lazy_weight import LazyWeight
from ._packing import pack, repack, unpack
from ._places import Place, place_of, place_on
from ._quantize import quantize
from ._weights import FLOATS, SCALES, VALUES, Weights, float_type, from_numpy, require_tensor

_METADATA_KEY = "dnnpy"
_Stored = tuple[torch.Tensor, Layout, torch.Tensor | None]
"""Packed bytes, their layout, and the order of the inputs."""


class PackedLayer(torch.nn.Module):  # type: ignore[misc]
    """[OC, IC] weights and their bias, in the layout that suits their device."""

    _packed: torch.Tensor
    _input_order: torch.Tensor | None
    _fpmath: str | None = None
    _experts = 0
    """If not 0, the outputs are those of so many experts in turn, for a grouped matmul."""

    def __init__(
        self,
        weight: torch.Tensor | QuantizedWeights | Weights,
        bias: torch.Tensor | None = None,
        *,
        dtype: torch.dtype | None = None,
        stream: Stream | None = None,
        fpmath: str | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)  # Not nn.Linear's, which would make floats.
        if not isinstance(stream, Stream | None):
            raise InvalidArguments(f"stream must be a dnnpy.Stream, not {type(stream).__name__}")
        self._fpmath = checked_fpmath(fpmath)
        self.dtype = getattr(weight, "dtype", torch.float32) if dtype is None else dtype
        if isinstance(weight, QuantizedWeights):
            if bias is not None and weight.bias is not None:
                raise InvalidArguments("bias is given, but the quantized weights have their own")
            bias = bias if weight.bias is None else from_numpy(weight.bias, DType.f32)
            weight = Weights.from_host(weight)
        elif not isinstance(weight, Weights):
            weight = Weights.from_floats(weight)
        values, order = weight.tensors[VALUES], weight.input_order
        if stream is not None and not values.is_cpu:
            raise InvalidArguments(
                f"stream is for host tensors: leave it out, and on {values.device} the layer "
                "follows torch's current stream"
            )
        self._stream, self._chosen = stream, None if stream is None else place_on(stream)
        self._stream_number = self._chosen.number if self._chosen else 0
        self.out_features = len(values)
        self.in_features = values.shape[1] if order is None else int(order.max()) + 1
        self._is_transposed, self._saves_weight = False, True
        self.bias = None if bias is None else self._own_bias(bias, values.device)
        self._store(*self._pack(weight), order)

    @property
    def weight(self) -> torch.Tensor:
        """The floats, computed when they are used. To change them, assign to it."""
        if torch.compiler.is_compiling():
            return self._floats()
        like = self._packed.new_empty((), dtype=self.dtype)
        like = like.expand(self.out_features, self.in_features)
        return LazyWeight(like, self._floats, self._assign)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._assign(value)
        elif name == "bias" and value is None:
            self.register_parameter(name, None)
        else:
            super().__setattr__(name, value)

    def _own_bias(self, bias: torch.Tensor, device: torch.device) -> torch.nn.Parameter:
        require_tensor("bias", bias)
        float_type("bias's dtype", bias.dtype)
        if bias.shape != (self.out_features,):
            raise InvalidArguments(
                f"bias has shape {list(bias.shape)}, but needs [{self.out_features}]"
            )
        return torch.nn.Parameter(bias.detach().to(device, self.dtype, copy=True), False)

    def _place(self, tensor: torch.Tensor) -> Place:
        return place_of(tensor.device, self._stream_number)

    def _pack(self, weights: Weights) -> tuple[torch.Tensor, Layout]:
        place = self._place(weights.tensors[VALUES])
        return pack(place, weights, float_type("dtype", self.dtype), self._fpmath, self._experts)

    def _store(self, packed: torch.Tensor, layout: Layout, order: torch.Tensor | None) -> None:
        # Not as non-persistent buffers, which transformers empties after loading a model.
        self.register_buffer("_packed", packed)
        self.register_buffer("_input_order", order)
        self._layout = layout.text

    def _suited(self, packed: torch.Tensor, layout: Layout, order: torch.Tensor | None) -> _Stored:
        """In the layout that suits their device."""
        if not packed.is_meta:
            place = self._place(packed)
            best = preferred(layout, place.engine, FLOATS[self.dtype], self._fpmath)
            packed, layout = repack(place, packed, layout, best), best
        return packed, layout, None if order is None else order.to(packed.device)

    def _floats(self) -> torch.Tensor:
        stored = self._packed, self._layout, self._input_order
        shape = self.out_features, self.in_features
        return _floats_of(*stored, shape, self.dtype, self._stream_number)

    def _assign(self, weight: torch.Tensor, device: torch.device | None = None) -> None:
        """Rounds new floats to this layer's type and groups."""
        require_tensor("weight", weight)
        if weight.shape != (shape := (self.out_features, self.in_features)):
            raise InvalidArguments(
                f"weight has shape {list(weight.shape)}, but needs {list(shape)}"
            )
        weight, layout = weight.detach().to(device or self._packed.device), parse(self._layout)
        if self._packed.device == weight.device and torch.equal(weight, self._floats()):
            return  # Rounding them again would move them.
        if SCALES in layout.types:
            weights = quantize(weight, layout.types[VALUES], layout.group_size)
        else:
            weights = Weights.from_floats(weight.to(self.dtype))
        self._overwrite(*self._pack(weights), None)

    def _overwrite(self, packed: torch.Tensor, layout: Layout, order: torch.Tensor | None) -> None:
        """In place if it can, since a CUDA graph may hold the address."""
        old = self._packed
        is_alike = layout.text == self._layout and order is None and self._input_order is None
        if is_alike and old.is_cuda and old.device == packed.device and not old.is_inference():
            packed = old.copy_(packed)
        self._store(packed, layout, order)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Behind `.to()`, `.cuda()` and `.half()`. The best layout depends on device and type."""
        packed, layout = self._packed, parse(self._layout)
        probe = fn(packed.new_empty(0, dtype=self.dtype))
        float_type("a dnnpy layer's dtype", probe.dtype)
        if not probe.is_meta:
            self._place(probe)
        if probe.dtype != self.dtype and SCALES not in layout.types and not packed.is_meta:
            floats = Weights.from_floats(self._floats().to(probe.dtype))
            self._store(*self._pack(floats), None)

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            is_safe = tensor.is_floating_point() or fn(tensor.new_empty(0)).dtype == tensor.dtype
            return fn(tensor) if is_safe else tensor.to(probe.device)  # As `.type()` casts all.

        super()._apply(convert, recurse)
        self.dtype, order = probe.dtype, self._input_order
        if packed.is_meta and order is not None:  # `to_empty` must leave valid indices.
            order = torch.arange(len(order), device=probe.device) % self.in_features
        self._store(*self._suited(self._packed, parse(self._layout), order))
        return self

    def _portable(self) -> dict[str, Any]:
        """Row-major and on the host. The layout's text carries the version."""
        packed, layout, order = self._packed, parse(self._layout), self._input_order
        plain = repack(self._place(packed), packed, layout, layout.plain())
        return {
            "packed": plain.to("cpu", copy=True),
            "layout": layout.plain().text,
            "input_order": None if order is None else order.cpu(),
        }

    def _unfold(self, portable: dict[str, Any], device: torch.device) -> _Stored:
        packed = portable["packed"].to(device, copy=True)
        return self._suited(packed, parse(portable["layout"]), portable["input_order"])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Saves as the replaced layer did. The codes ride along, so that loading is exact."""
        if self._saves_weight and not self._packed.is_meta:
            weight = self._floats().cpu()
            metadata = getattr(destination, "_metadata", None)
            if SCALES in parse(self._layout).types and metadata is not None:
                metadata.setdefault(prefix[:-1], {})[_METADATA_KEY] = self._portable()
        else:
            shape = self.out_features, self.in_features
            weight = torch.empty(shape, dtype=self.dtype, device="meta")
        destination[f"{prefix}weight"] = weight.T.contiguous() if self._is_transposed else weight
        if self.bias is not None:
            destination[f"{prefix}bias"] = self.bias if keep_vars else self.bias.detach()

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key, missing, unexpected = f"{prefix}weight", list[str](), list[str]()
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing, unexpected, error_msgs
        )
        missing_keys += (name for name in missing if name.removeprefix(prefix) not in self._buffers)
        unexpected_keys += (name for name in unexpected if name != key)
        if key not in state_dict:
            missing_keys.append(key)
            return
        try:
            self._load(state_dict[key], local_metadata.get(_METADATA_KEY))
        except Error as error:
            error_msgs.append(f"{key}: {error}")

    def _load(self, weight: torch.Tensor, portable: dict[str, Any] | None) -> None:
        require_tensor("weight", weight)
        device = weight.device if self._packed.is_meta else self._packed.device
        weight = weight.T if self._is_transposed else weight
        shape = self.out_features, self.in_features
        is_quantized = SCALES in parse(self._layout).types
        if portable and is_quantized and weight.shape == shape and weight.dtype in FLOATS:
            packed, layout, order = self._unfold(portable, device)
            floats = _floats_of(
                packed, layout.text, order, shape, weight.dtype, self._stream_number
            )
            if torch.equal(floats, weight.to(device)):  # Else the caller has edited them.
                self._overwrite(packed, layout, order)
                return
        self._assign(weight, device)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__(), _stream=None, _chosen=None, _stream_number=0)
        state["_buffers"] = dict(self._buffers, _packed=None, _input_order=None)
        # As bytes, since torch.load may fill tensors only after __setstate__. `device` is an
        # empty tensor, so that map_location applies.
        torch.save(self._portable(), stored := io.BytesIO())
        own = {"version": 1, "weights": stored.getvalue(), "device": self._packed.new_empty(0)}
        return state | {_METADATA_KEY: own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = state.pop(_METADATA_KEY)
        if own["version"] != 1:
            raise Unimplemented(
                f"this layer was pickled in version {own['version']}, but this release reads "
                "version 1: upgrade dnnpy"
            )
        super().__setstate__(state)
        portable = torch.load(io.BytesIO(own["weights"]), weights_only=True)
        self._store(*self._unfold(portable, own["device"].device))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        memo |= {id(self._stream): self._stream, id(self._chosen): self._chosen}
        twin.__dict__.update(copy.deepcopy(super().__getstate__(), memo))
        return twin


def checked_fpmath(fpmath: str | None) -> str | None:
    return None if fpmath is None else Attr(fpmath=fpmath).fpmath


def _floats_of(
    packed: torch.Tensor, layout: str, order: Any, shape: Any, dtype: torch.dtype, stream: int
) -> torch.Tensor:
    floats = torch.ops.dnnpy.dequantize(packed, layout, dtype, stream)
    return floats if order is None else floats.new_zeros(shape).index_add_(1, order, floats)


def is_unobserved(input: torch.Tensor, *others: torch.Tensor | None) -> bool:
    """By autograd, a tracer, a mode or a subclass."""
    needs_gradient = input.requires_grad
    for other in others:
        needs_gradient |= other is not None and other.requires_grad
    return type(input) is torch.Tensor and not (
        (needs_gradient and torch.is_grad_enabled())
        or input.is_meta
        or is_in_torch_dispatch_mode()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def checked_input(layer: PackedLayer, input: torch.Tensor, is_eager: bool) -> torch.Tensor:
    """The input, in autocast's type if that is on."""
    if not isinstance(input, torch.Tensor) or (
        is_eager and (input.is_nested or input.layout != torch.strided)
    ):
        require_tensor("input", input)
    dtype, device_type = layer.dtype, "cuda" if input.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type) and input.dtype in FLOATS:
        dtype = torch.get_autocast_dtype(device_type)
        input = input.to(dtype)
    if input.dtype != dtype or not input.ndim or input.size(-1) != layer.in_features:
        raise InvalidArguments(
            f"input is {input.dtype} {list(input.shape)}, but this layer was made for "
            f"{dtype} [..., {layer.in_features}]. To change a type, use .to() or autocast"
        )
    return input


def packed_of(layer: PackedLayer) -> tuple[torch.Tensor, str]:
    """The bytes of its weights, and the text of their layout."""
    return layer._packed, layer._layout


def place_of_layer(layer: PackedLayer) -> Place:
    return layer._place(layer._packed)


def activations_type(layer: PackedLayer) -> torch.dtype:
    kind = layer._packed.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else layer.dtype


def weights_of(layer: PackedLayer) -> Weights:
    weights = unpack(layer._place(layer._packed), layer._packed, parse(layer._layout))
    return weights._replace(input_order=layer._input_order)


def mark_transposed(layer: PackedLayer) -> None:
    """Its state has the weight as [IC, OC], like the Conv1D that it replaces."""
    layer._is_transposed = True


def is_transposed(layer: PackedLayer) -> bool:
    return layer._is_transposed


def set_saves_weight(model: torch.nn.Module, saves: bool) -> None:
    """Without it, `state_dict()` has a meta tensor for each packed weight, and costs nothing."""
    for layer in model.modules():
        if isinstance(layer, PackedLayer):
            layer._saves_weight = saves


def has_input_order(layer: PackedLayer) -> bool:
    return layer._input_order is not None
