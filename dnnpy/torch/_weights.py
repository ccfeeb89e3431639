"""A layer's weights as plain tensors, on any device."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .. import DType, InvalidArguments
from ..checkpoints import QuantizedWeights

VALUES, SCALES, ZERO_POINTS = NAMES = ("weights", "weights_scales", "weights_zero_points")
"""As a fully connected layer names its arguments."""
FAST_GROUP = 32
"""The tensor-core kernels take groups that are a multiple of this."""
FLOATS = {torch.float32: DType.f32, torch.float16: DType.f16, torch.bfloat16: DType.bf16}
TORCH_TYPES = {dtype: key for key, dtype in FLOATS.items()} | {
    DType.f64: torch.float64,
    DType.u8: torch.uint8,
    DType.s8: torch.int8,
}
_WIDER = {DType.u4: DType.u8, DType.s4: DType.s8, DType.f4_e2m1: DType.f16, DType.e8m0: DType.f32}


class Weights(NamedTuple):
    """Like QuantizedWeights. Float weights have no scales."""

    tensors: Mapping[str, torch.Tensor]
    """Each is in the carrier of its type."""
    types: Mapping[str, DType]
    group_size: int = 0
    input_order: torch.Tensor | None = None

    @classmethod
    def from_floats(cls, weight: torch.Tensor) -> "Weights":
        require_matrix(weight)
        return cls({VALUES: weight.detach()}, {VALUES: FLOATS[weight.dtype]})

    @classmethod
    def from_host(cls, host: QuantizedWeights, device: Any = "cpu") -> "Weights":
        tensors, types = {}, {}
        for name, array in zip(NAMES, (host.values, host.scales, host.zero_points), strict=True):
            if array is not None:
                types[name] = next(dtype for dtype in DType if dtype.numpy == array.dtype)
                tensors[name] = from_numpy(array, carrier(types[name])).to(device)
        order = host.input_order
        order = None if order is None else torch.tensor(order, dtype=torch.int64, device=device)
        return cls(tensors, types, host.group_size, order)

    def regrouped(self, size: int) -> "Weights":
        """The same weights, in groups of a `size` that divides theirs."""
        values = self.tensors[VALUES]
        groups = torch.arange(0, values.shape[1], size, device=values.device) // self.group_size
        tensors = {n: t if n == VALUES else t[:, groups] for n, t in self.tensors.items()}
        return self._replace(tensors=tensors, group_size=size)


def carrier(dtype: DType) -> DType:
    """A type that torch computes with, and that holds every value of `dtype`."""
    return _WIDER.get(dtype, dtype)


def from_numpy(array: Any, dtype: DType) -> torch.Tensor:
    """Through integers, as numpy cannot hand torch a bfloat16."""
    copy = array.astype(dtype.numpy, order="C")
    return torch.from_numpy(copy.view(f"i{copy.itemsize}")).view(TORCH_TYPES[dtype])


def float_type(name: str, dtype: Any) -> DType:
    if dtype not in FLOATS:
        raise InvalidArguments(f"{name} is {dtype!r}, not one of {', '.join(map(str, FLOATS))}")
    return FLOATS[dtype]


def require_tensor(name: str, tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise InvalidArguments(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if not (tensor.is_cpu or tensor.is_cuda) or tensor.layout != torch.strided or tensor.is_nested:
        raise InvalidArguments(
            f"{name} must be dense and on cuda or the cpu, but is {tensor.layout} on "
            f"{tensor.device}"
        )


def require_matrix(weight: Any) -> None:
    require_tensor("weight", weight)
    float_type("weight's dtype", weight.dtype)
    if weight.ndim != 2:
        raise InvalidArguments(f"weight has shape {list(weight.shape)}, but needs [OC, IC]")
