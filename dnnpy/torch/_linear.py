"""The layer."""

from collections.abc import Iterable

import torch

from .. import Descriptor, InvalidArguments, MemoryDesc, Stream
from ..checkpoints import QuantizedWeights
from . import _ops
from ._experts import Experts, compile_experts
from ._layout import parse
from ._packed_layer import (
    PackedLayer,
    activations_type,
    checked_input,
    is_unobserved,
    packed_of,
    weights_of,
)
from ._shard import take_inputs, take_outputs
from ._weights import FLOATS, VALUES, Weights


class Linear(PackedLayer, torch.nn.Linear):  # type: ignore[misc]
    """`x @ weight.T + bias`, with the weights packed and frozen on the device where they are.

    `dtype` is that of `x` and the result: by default a float weight's own, else float32.
    `fpmath` is that of an Attr. It is an nn.Linear so that peft knows it.
    """

    def __init__(
        self,
        weight: torch.Tensor | QuantizedWeights | Weights,
        bias: torch.Tensor | None = None,
        *,
        dtype: torch.dtype | None = None,
        stream: Stream | None = None,
        fpmath: str | None = None,
    ) -> None:
        super().__init__(weight, bias, dtype=dtype, stream=stream, fpmath=fpmath)
        if stream is not None:  # Others may yet be moved, so they compile when they are called.
            self.descriptor.create()

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        is_eager = not torch.compiler.is_compiling()
        input = checked_input(self, input, is_eager)
        buffers, bias = self._buffers, self._parameters.get("bias")
        if buffers["_input_order"] is not None:
            input = input.index_select(-1, buffers["_input_order"])
        if is_eager and is_unobserved(input, bias):
            operator = _ops.linear  # Torch's dispatcher would take as long as the launch.
        elif torch.is_grad_enabled():
            operator = torch.ops.dnnpy.linear.default
        else:
            operator = torch.ops.dnnpy.linear.no_grad
        return operator(input, buffers["_packed"], bias, self._layout, self._stream_number)

    @property
    def descriptor(self) -> Descriptor:
        """What runs, on the present device."""
        return self._describe(self.dtype)

    def shard(self, dim: int, rank: int, world_size: int) -> "Linear":
        """One of `world_size` equal parts of the outputs (`dim=0`) or of the inputs (`dim=1`).

        The results of the first kind are concatenated. Those of the second are summed, and so
        only rank 0 keeps the bias.
        """
        if dim not in (0, 1) or rank not in range(world_size):
            raise InvalidArguments(
                f"dim={dim!r} must be 0 or 1, and rank={rank!r} from 0 to {world_size - 1}"
            )
        extent = (self.out_features, self.in_features)[dim]
        if extent % world_size:
            raise InvalidArguments(
                f"{extent} {('outputs', 'inputs')[dim]} do not split into {world_size} equal parts"
            )
        start, stop = extent // world_size * rank, extent // world_size * (rank + 1)
        bias = self.bias
        if bias is not None:
            bias = bias[start:stop] if dim == 0 else None if rank else bias
        weights = (take_outputs, take_inputs)[dim](weights_of(self), start, stop)
        stream = self._stream if self._packed.is_cpu else None
        part = Linear(weights, bias, dtype=self.dtype, stream=stream, fpmath=self._fpmath)
        part._is_transposed, part.training = self._is_transposed, self.training
        return part

    def reset_parameters(self) -> None:
        """The weights are frozen."""

    def extra_repr(self) -> str:
        impl = "" if self._packed.is_meta else f", impl={self.descriptor.impl}"
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"weights={parse(self._layout).types[VALUES]}{impl}"
        )

    def _describe(self, dtype: torch.dtype) -> Descriptor:
        bias = None if self.bias is None else MemoryDesc(self.bias.shape, FLOATS[self.bias.dtype])
        place, layout = self._place(self._packed), parse(self._layout)
        return _ops.lazy_primitive(place, layout, FLOATS[dtype], bias).descriptor


def warm_up(model: torch.nn.Module, rows: Iterable[int] | None = None) -> None:
    """Compiles now what the layers need for inputs of these numbers of rows, or of any number."""
    if not isinstance(model, torch.nn.Module):
        raise InvalidArguments(f"model must be a torch.nn.Module, not {type(model).__name__}")
    counts = None if rows is None else list(rows) if isinstance(rows, Iterable) else [rows]
    if not all(isinstance(count, int) and count >= 0 for count in counts or ()):
        raise InvalidArguments(f"rows={rows!r} must list whole numbers, from 0")
    for experts in (module for module in model.modules() if isinstance(module, Experts)):
        compile_experts(experts)
    for layer in (module for module in model.modules() if isinstance(module, Linear)):
        packed, dtype = packed_of(layer)[0], activations_type(layer)
        if counts is None:
            layer._describe(dtype).create()
        for count in counts or ():
            layer.forward(packed.new_zeros((count, layer.in_features), dtype=dtype))
