"""The layer, and the swap of a model's nn.Linear layers for it."""

import fnmatch
import functools
import threading
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray

from .. import (
    RUNTIME,
    DType,
    Engine,
    Error,
    FullyConnectedDesc,
    InvalidArguments,
    Memory,
    MemoryDesc,
    Primitive,
    Stream,
)
from ..checkpoints import Checkpoint, FloatWeights, QuantizedWeights, quantize

_DTYPES = {torch.float32: DType.f32, torch.float16: DType.f16, torch.bfloat16: DType.bf16}
_MOST_ROWS_KEPT = 16
"""Decoding reuses each layer's small buffers; a prompt's large ones are freed after the call."""


class Linear(torch.nn.Module):  # type: ignore[misc]
    """`x @ weight.T + bias` for host tensors, with the weights packed and frozen on the device.

    `dtype` is that of `x` and the result: by default a float weight's own, else float32.
    """

    def __init__(
        self,
        weight: torch.Tensor | QuantizedWeights,
        bias: torch.Tensor | None = None,
        *,
        dtype: torch.dtype | None = None,
        stream: Stream | None = None,
    ) -> None:
        super().__init__()
        self._stream = _default_stream() if stream is None else stream
        if not isinstance(self._stream, Stream):
            raise InvalidArguments(f"stream must be a dnnpy.Stream, not {type(stream).__name__}")
        self.dtype = getattr(weight, "dtype", torch.float32) if dtype is None else dtype
        layer = _host_weights(weight, bias)
        self.out_features, self.in_features = layer.shape
        stored = _dtype_of("dtype", self.dtype)
        dst, src = (MemoryDesc((RUNTIME, features), stored) for features in layer.desc.dims)
        self.descriptor = FullyConnectedDesc(
            self._stream.engine, src, layer.desc, dst, layer.bias_desc, layer.attr()
        )
        self._packed = layer.upload(self._stream, self.descriptor, src_is_reordered=True)
        self._grouping: dict[str, Any] | None = None
        if isinstance(layer, QuantizedWeights):
            self._grouping = {"group_size": layer.group_size, "input_order": layer.input_order}
        self._input_order = None if layer.input_order is None else torch.tensor(layer.input_order)
        self._primitive = self.descriptor.create()
        self._kept_call: _Call | None = None
        self._lock = threading.Lock()

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        _require_host_tensor("input", input)
        if input.dtype != self.dtype or input.shape[-1:] != (self.in_features,):
            raise InvalidArguments(
                f"input is {input.dtype} {list(input.shape)}, but this layer was made for "
                f"{self.dtype} [..., {self.in_features}]"
            )
        if input.requires_grad and torch.is_grad_enabled():
            return _WithInputGradient.apply(input, self)
        return self._multiply(input)

    def _multiply(self, input: torch.Tensor) -> torch.Tensor:
        result = input.new_empty((*input.shape[:-1], self.out_features))
        rows = input.shape[:-1].numel()
        if self._input_order is not None:
            input = input.index_select(-1, self._input_order)
        if result.numel():
            with self._lock:
                call = self._kept_call
                if call is None or call.rows != rows:
                    call = _Call(self._primitive, self._packed, rows)
                    self._kept_call = call if rows <= _MOST_ROWS_KEPT else None
                call.run(self._stream, input.contiguous(), result)
        return result

    @functools.cached_property
    def weight(self) -> torch.Tensor:
        """A float copy, fetched from the device on first use. Changes to it have no effect."""
        return self._float_weight()

    @functools.cached_property
    def bias(self) -> torch.Tensor | None:
        """A copy, like `weight`."""
        bias = self._fetch("bias")
        return None if bias is None else _to_torch(bias).to(self.dtype)

    def _fetch(self, name: str) -> Any:
        return self._packed[name].numpy() if name in self._packed else None

    def _stored_weight(self) -> torch.Tensor | QuantizedWeights:
        if self._grouping is None:
            return _to_torch(self._fetch("weights"))
        names = ("weights", "weights_scales", "weights_zero_points")
        return QuantizedWeights(*map(self._fetch, names), **self._grouping)

    def _float_weight(self) -> torch.Tensor:
        weight = self._stored_weight()
        floats = _to_torch(weight.dequantize()) if isinstance(weight, QuantizedWeights) else weight
        return floats.to(self.dtype)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Saves as nn.Linear does, so that a saved model is whole."""
        destination[f"{prefix}weight"] = self._float_weight()
        if self.bias is not None:
            destination[f"{prefix}bias"] = self.bias

    def __reduce__(self) -> tuple[Any, ...]:
        return self._rebuilder(None), ()

    def __deepcopy__(self, memo: Any) -> "Linear":
        return self._rebuilder(self._stream)()

    def _rebuilder(self, stream: Stream | None) -> "functools.partial[Linear]":
        bias = self._fetch("bias")
        arguments = self._stored_weight(), None if bias is None else _to_torch(bias)
        return functools.partial(Linear, *arguments, dtype=self.dtype, stream=stream)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"weights={self._packed['weights'].desc.dtype}, impl={self.descriptor.impl}"
        )


class _Call:
    """A layer bound to device buffers for one count of rows."""

    def __init__(self, primitive: Primitive, packed: dict[str, Memory], rows: int) -> None:
        self.rows = rows
        engine, args = primitive.descriptor.engine, primitive.descriptor.args
        self._src, self._dst = (
            Memory(engine, MemoryDesc((rows, desc.dims[1]), desc.dtype))
            for desc in (args["src"], args["dst"])
        )
        self._bound = primitive.bind(src=self._src, dst=self._dst, **packed)

    def run(self, stream: Stream, input: torch.Tensor, result: torch.Tensor) -> None:
        self._src.write(stream, input.view(self._src.desc.dims), blocking=False)
        self._bound(stream)
        result.copy_(_to_torch(self._dst.numpy()).view_as(result))


class _WithInputGradient(torch.autograd.Function):  # type: ignore[misc]
    """Without it, the layers before a Linear would silently stop learning."""

    @staticmethod
    def forward(context: Any, input: torch.Tensor, layer: Linear) -> torch.Tensor:
        context.layer = layer
        return layer._multiply(input)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient @ context.layer.weight, None


def replace_linears(
    model: torch.nn.Module,
    weights: str | Checkpoint | None = None,
    group_size: int | None = 128,
    *,
    skip: Sequence[str] = (),
    stream: Stream | None = None,
) -> list[str]:
    """Swaps the nn.Linear layers inside `model` for Linear, all or none, and returns their names.

    `weights` is None to keep their floats, a type to quantize them to, or a Checkpoint whose
    quantized layers take their places. `skip` holds shell patterns of names to leave alone.
    """
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.nn.Linear):
        raise InvalidArguments(
            f"model must be a torch.nn.Module that contains layers, not {type(model).__name__}"
        )
    modules = model.named_modules(remove_duplicate=False)
    # A subclass may compute something else.
    found = {name: module for name, module in modules if type(module) is torch.nn.Linear}
    if isinstance(weights, Checkpoint):
        if not weights.layers:
            raise InvalidArguments(f"{weights} has no quantized layers")
        if strangers := [name for name in weights.layers if name not in found]:
            raise InvalidArguments(f"{weights} has layer {strangers[0]!r}, but the model does not")
    chosen = dict(found)
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not (matches := fnmatch.filter(found, pattern)):
            raise InvalidArguments(f"skip={pattern!r} matches the name of no nn.Linear")
        chosen = {name: module for name, module in chosen.items() if name not in matches}
    replacements = {}
    for name, module in chosen.items():
        try:
            if module not in replacements:
                replacements[module] = _replacement(name, module, weights, group_size, stream)
        except Error as error:
            raise type(error)(f"{name}: {error}") from error.__cause__
    for name, module in chosen.items():
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, replacements[module])
    return list(chosen)


def _replacement(
    name: str, module: Any, weights: Any, group_size: int | None, stream: Stream | None
) -> Linear:
    if module._forward_hooks or module._forward_pre_hooks:
        raise InvalidArguments("it has forward hooks, which would be lost: remove them, or skip it")
    weight, bias = module.weight, module.bias
    if isinstance(weights, Checkpoint):
        if name in weights.layers:
            weight, bias = weights.layer(name), None
            if weight.shape != module.weight.shape:
                raise InvalidArguments(
                    f"its weight is {list(module.weight.shape)}, but {weights} has {weight}"
                )
    elif weights is not None:
        weight = quantize(_to_numpy("weight", weight), weights, group_size)
    layer = Linear(weight, bias, dtype=module.weight.dtype, stream=stream)
    layer.train(module.training)
    return layer


def _host_weights(weight: Any, bias: torch.Tensor | None) -> FloatWeights | QuantizedWeights:
    bias_values = None if bias is None else _to_numpy("bias", bias)
    if not isinstance(weight, QuantizedWeights):
        values = _to_numpy("weight", weight)
        if values.ndim != 2:
            raise InvalidArguments(f"weight has shape {list(values.shape)}, but needs [OC, IC]")
        return FloatWeights(values, bias=bias_values)
    if bias is not None and weight.bias is not None:
        raise InvalidArguments("bias is given, but the quantized weights have their own")
    return weight if bias is None else attrs.evolve(weight, bias=bias_values)


@functools.cache
def _default_stream() -> Stream:
    return Stream(Engine.default())


def _dtype_of(name: str, dtype: Any) -> DType:
    if dtype not in _DTYPES:
        raise InvalidArguments(f"{name} is {dtype!r}, not one of {', '.join(map(str, _DTYPES))}")
    return _DTYPES[dtype]


def _require_host_tensor(name: str, tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise InvalidArguments(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
        raise InvalidArguments(
            f"{name} must be dense and on the cpu, but is {tensor.layout} on {tensor.device}"
        )


def _to_numpy(name: str, tensor: torch.Tensor) -> NDArray[Any]:
    _require_host_tensor(name, tensor)
    dtype = _dtype_of(f"{name}'s dtype", tensor.dtype)
    return _bits(tensor).view(dtype.numpy)


def _bits(tensor: torch.Tensor) -> NDArray[Any]:
    """Shares the tensor's memory, as integers: torch cannot hand numpy a bfloat16."""
    integers = torch.int32 if tensor.itemsize == 4 else torch.int16
    return np.asarray(tensor.detach().resolve_neg().view(integers).numpy())


def _to_torch(array: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
