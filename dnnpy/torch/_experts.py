"""A block's experts."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

import torch

from .. import Descriptor, DType, InvalidArguments, MemoryDesc, Unimplemented
from ..checkpoints import QuantizedWeights, stack
from ..post_ops import Glu
from . import _experts_ops
from ._layout import parse
from ._ops import lazy_primitive
from ._packed_layer import (
    PackedLayer,
    activations_type,
    checked_input,
    is_unobserved,
    packed_of,
    place_of_layer,
    weights_of,
)
from ._weights import FLOATS, VALUES, Weights, from_numpy, require_tensor

SWIGLU = Glu("swish", 1)
STATE_NAMES = {
    "gate_up_proj": "_gate_up.weight",
    "gate_up_proj_bias": "_gate_up.bias",
    "down_proj": "_down.weight",
    "down_proj_bias": "_down.bias",
}
"""transformers' name for each tensor, and ours."""
_Given: TypeAlias = torch.Tensor | Sequence[QuantizedWeights] | Weights


class _Projection(PackedLayer):
    """It is no nn.Linear, since peft would wrap it, and nothing calls it."""

    def __init__(self, weights: Weights, bias: Any, **options: Any) -> None:
        self._experts, outputs, _ = weights.tensors[VALUES].shape
        if bias is not None and bias.shape != (self._experts, outputs):
            raise InvalidArguments(
                f"a bias has shape {list(bias.shape)}, but needs {[self._experts, outputs]}"
            )
        bias = None if bias is None else bias.flatten()
        super().__init__(weights.changed(lambda t: t.flatten(0, 1)), bias, **options)

    def describe(self, dtype: torch.dtype, glu: Glu | None) -> Descriptor:
        dims = self._experts, self.out_features // self._experts
        bias = None if self.bias is None else MemoryDesc(dims, FLOATS[self.bias.dtype])
        place, layout = self._place(self._packed), parse(self._layout)
        return lazy_primitive(place, layout, FLOATS[dtype], bias, glu).descriptor


class Experts(torch.nn.Module):  # type: ignore[misc]
    """Each token's weighted sum of `down(glu(gate_up(x)))` over the experts that it chose.

    `gate_up` is [experts, 2 * F, H] and `down` [experts, H, F]: a float tensor, or a list with each
    expert's QuantizedWeights. The gate's rows come first, or are the even ones if `interleaved`.
    `dtype` and `fpmath` are as in Linear.
    """

    def __init__(
        self,
        gate_up: _Given,
        down: _Given,
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        *,
        glu: Glu = SWIGLU,
        interleaved: bool = False,
        dtype: torch.dtype | None = None,
        fpmath: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(glu, Glu):
            raise InvalidArguments(f"glu must be a post_ops.Glu, not {type(glu).__name__}")
        dtype = getattr(gate_up, "dtype", torch.float32) if dtype is None else dtype
        first, gate_up_bias = stacked("gate_up", gate_up, gate_up_bias)
        second, down_bias = stacked("down", down, down_bias)
        shapes = [list(weights.tensors[VALUES].shape) for weights in (first, second)]
        self.num_experts, features, width = shapes[1]
        if shapes[0] != [self.num_experts, 2 * width, features] or 0 in shapes[1]:
            raise InvalidArguments(
                f"gate_up has shape {shapes[0]} and down {shapes[1]}, but they need "
                "[experts, 2 * F, H] and [experts, H, F], with none of them 0"
            )
        self._settings = _experts_ops.settings_text(glu)
        self._is_interleaved, self._is_transposed = bool(interleaved), False
        if not interleaved:
            first = first.changed(_by_turns)
            if gate_up_bias is not None and gate_up_bias.shape[1:] == (2 * width,):
                gate_up_bias = _by_turns(gate_up_bias)
        self._gate_up = _Projection(first, gate_up_bias, dtype=dtype, fpmath=fpmath)
        self._down = _Projection(second, down_bias, dtype=dtype, fpmath=fpmath)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        """[T, H], and [T, k] twice. An index that names no expert adds nothing."""
        is_eager, first, second = not torch.compiler.is_compiling(), self._gate_up, self._down
        x, biases = checked_input(first, hidden_states, is_eager), (first.bias, second.bias)
        if is_eager and not (type(top_k_index) is type(top_k_weights) is torch.Tensor):
            require_tensor("top_k_index", top_k_index)
            require_tensor("top_k_weights", top_k_weights)
        if is_eager and is_unobserved(x, top_k_weights, *biases):
            operator = _experts_ops.experts
        elif torch.is_grad_enabled():
            operator = torch.ops.dnnpy.experts.default
        else:
            operator = torch.ops.dnnpy.experts.no_grad
        (gate_up, gate_up_layout), (down, down_layout) = packed_of(first), packed_of(second)
        stored = gate_up, biases[0], down, biases[1], gate_up_layout, down_layout
        return operator(x, top_k_index, top_k_weights, *stored, self._settings)

    @property
    def descriptors(self) -> tuple[Descriptor, Descriptor]:
        """The grouped matmuls that run on the present device: gate and up, and then down."""
        dtype, glu = activations_type(self._down), _experts_ops.glu_in(self._settings)
        return self._gate_up.describe(dtype, glu), self._down.describe(dtype, None)

    def __repr__(self) -> str:
        layout = parse(packed_of(self._down)[1])
        return (
            f"Experts(num_experts={layout.experts}, features={self._gate_up.in_features}, "
            f"width={layout.columns}, weights={layout.types[VALUES]})"
        )

    def state_dict(self, *arguments: Any, prefix: str = "", **options: Any) -> Any:
        """Saves as the replaced module did. The codes ride along, so that loading is exact."""
        state = super().state_dict(*arguments, prefix=prefix, **options)
        for name, own in STATE_NAMES.items():
            if (tensor := state.pop(prefix + own, None)) is not None:
                state[prefix + name] = self._as_given(name, tensor).contiguous()
        return state

    def _as_given(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.unflatten(0, (self.num_experts, -1))
        if name.startswith("gate_up") and not self._is_interleaved:
            tensor = torch.cat([tensor[:, 0::2], tensor[:, 1::2]], 1)
        return tensor.transpose(1, -1) if self._is_transposed else tensor

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        """Renames the tensors, which torch then hands to the projections."""
        for name, own in STATE_NAMES.items():
            layer = self.get_submodule(own.partition(".")[0])
            dims = layer.out_features, *[layer.in_features] * own.endswith("weight")
            shape = self._as_given(name, torch.empty(dims, device="meta")).shape
            if (tensor := state.pop(prefix + name, None)) is None:
                continue
            if getattr(tensor, "shape", None) != shape:
                others[-1].append(f"{prefix}{name}: it must be a tensor of shape {list(shape)}")
                continue
            tensor = tensor.transpose(1, -1) if self._is_transposed else tensor
            if name.startswith("gate_up") and not self._is_interleaved:
                tensor = _by_turns(tensor)
            state[prefix + own] = tensor.flatten(0, 1)
        super()._load_from_state_dict(state, prefix, *others)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _experts_ops.glu_in(state["_settings"])  # It refuses a later version.
        super().__setstate__(state)


def stacked(name: str, given: Any, bias: Any = None, device: Any = "cpu") -> tuple[Weights, Any]:
    """Weights whose tensors are [experts, OC, ...], and their bias. `device` is for a list."""
    if bias is not None:
        require_tensor(f"{name}_bias", bias)
    if isinstance(given, Weights):
        return given, bias
    if isinstance(given, torch.Tensor) and given.ndim == 3:
        weights = Weights.from_floats(given.flatten(0, 1))
    elif isinstance(given, Sequence) and {type(each) for each in given} == {QuantizedWeights}:
        refuse_act_order(given)
        if len(shapes := {each.shape for each in given}) > 1:
            raise InvalidArguments(f"{name}'s experts differ in shape: {sorted(shapes)}")
        weights = Weights.from_host(host := stack(given), device)
        if host.bias is not None:
            if bias is not None:
                raise InvalidArguments(f"{name}_bias is given, but the weights have their own")
            bias = from_numpy(host.bias, DType.f32).view(len(given), -1)
    else:
        raise InvalidArguments(f"{name} must be a 3-D tensor, or a list of QuantizedWeights")
    return weights.changed(
        lambda t: t.unflatten(0, (len(given), len(t) // max(len(given), 1)))
    ), bias


def refuse_act_order(layers: Sequence[QuantizedWeights]) -> None:
    if any(layer.input_order is not None for layer in layers):
        raise Unimplemented("experts cannot be in act-order, as each would need its own input")


def _by_turns(halves: torch.Tensor) -> torch.Tensor:
    """Along axis 1, as a Glu wants gate and up."""
    return halves.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def mark_experts_transposed(experts: Experts) -> None:
    """Its state has the weights as [experts, IC, OC], like gpt-oss's."""
    experts._is_transposed = True


def compile_experts(experts: Experts) -> None:
    first, second = experts.descriptors
    dtype, layer = first.args["src"].dtype, experts._gate_up
    for descriptor in (first, second):
        descriptor.create()
    for weights_type in {dtype, DType.f32}:
        sizes = experts.num_experts, layer.in_features, dtype, weights_type
        for primitive in _experts_ops.routing(place_of_layer(layer), *sizes):
            primitive.descriptor.create()


def layers_of(experts: Experts) -> Iterator[tuple[int, int, Weights, torch.Tensor | None]]:
    """Each layer of each expert: the expert, 0 to 2 for gate, up and down, its weights and bias."""
    for layer, kinds in ((experts._gate_up, (0, 1)), (experts._down, (2,))):
        weights, size = weights_of(layer), layer.out_features // experts.num_experts
        for expert in range(experts.num_experts):
            for first, kind in enumerate(kinds, expert * size):
                rows = torch.arange(first, (expert + 1) * size, len(kinds))
                bias = None if layer.bias is None else layer.bias.detach()[rows]
                yield expert, kind, weights.changed(itemgetter(rows)), bias
