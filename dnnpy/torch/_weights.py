"""A layer's weights as plain tensors, on any device."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import DType, InvalidArguments
from ..checkpoints import QuantizedWeights

VALUES, SCALES, ZERO_POINTS = "weights", "weights_scales", "weights_zero_points"
"""As a fully connected layer names its arguments."""
SUPER_SCALES, MINS, SUPER_MINS = "weights_super_scales", "weights_mins", "weights_super_mins"
PARAMETERS = {
    name: name.removeprefix("weights_")
    for name in (SCALES, ZERO_POINTS, SUPER_SCALES, MINS, SUPER_MINS)
}
"""With the field of each in an Attr and in QuantizedWeights."""
FAST_GROUP = 32
"""The tensor-core kernels take groups that are a multiple of this."""
FLOATS = {torch.float32: DType.f32, torch.float16: DType.f16, torch.bfloat16: DType.bf16}
TORCH_TYPES = {dtype: key for key, dtype in FLOATS.items()} | {
    DType.f64: torch.float64,
    DType.u8: torch.uint8,
    DType.s8: torch.int8,
    DType.f8_e4m3: torch.float8_e4m3fn,
    DType.f8_e5m2: torch.float8_e5m2,
}
_WIDER = {DType.u4: DType.u8, DType.s4: DType.s8, DType.f4_e2m1: DType.f16, DType.e8m0: DType.f32}


class Weights(NamedTuple):
    """Like QuantizedWeights. Float weights have no scales."""

    tensors: Mapping[str, torch.Tensor]
    """Each is in the carrier of its type."""
    types: Mapping[str, DType]
    group_size: int = 0
    input_order: torch.Tensor | None = None
    super_group_size: int = 0
    codebook: tuple[float, ...] = ()

    @classmethod
    def from_floats(cls, weight: torch.Tensor) -> "Weights":
        require_matrix(weight)
        return cls({VALUES: weight.detach()}, {VALUES: FLOATS[weight.dtype]})

    @classmethod
    def from_host(cls, host: QuantizedWeights, device: Any = "cpu") -> "Weights":
        tensors, types = {}, {}
        for name, field in {VALUES: "values", **PARAMETERS}.items():
            if (array := getattr(host, field)) is not None:
                if name != VALUES and host.group_rows > 1:  # So that any outputs make a shard.
                    array = array[np.arange(len(host.values)) // host.group_rows]
                types[name] = next(dtype for dtype in DType if dtype.numpy == array.dtype)
                tensors[name] = from_numpy(array, carrier(types[name])).to(device)
        order = host.input_order
        order = None if order is None else torch.tensor(order, dtype=torch.int64, device=device)
        has_super = types.keys() & {SUPER_SCALES, SUPER_MINS}
        super_size = host.super_group_size if has_super else 0
        return cls(tensors, types, host.group_size, order, super_size, host.codebook or ())

    def parameter(self, name: str, columns: torch.Tensor) -> torch.Tensor:
        """Its values for these inputs."""
        size = self.super_group_size if name in (SUPER_SCALES, SUPER_MINS) else self.group_size
        return self.tensors[name][:, columns // size]

    def dequantize(self) -> torch.Tensor:
        """In float32, with the inputs in their stored order."""
        values = self.tensors[VALUES]
        columns = torch.arange(values.shape[1], device=values.device)

        def spread(name: str, absent: float) -> Any:
            return self.parameter(name, columns).float() if name in self.tensors else absent

        if self.codebook:
            values = values.new_tensor(self.codebook, dtype=torch.float32)[values.int()]
        scaled = (values.float() - spread(ZERO_POINTS, 0)).mul_(
            spread(SUPER_SCALES, 1) * spread(SCALES, 1)
        )
        return scaled.add_(spread(SUPER_MINS, 1) * spread(MINS, 0))

    def changed(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Weights":
        """With the same `change` to the rows of each tensor."""
        return self._replace(tensors={name: change(t) for name, t in self.tensors.items()})

    def regrouped(self, size: int) -> "Weights":
        """The same weights, in groups of a `size` that divides theirs."""
        values = self.tensors[VALUES]
        starts = torch.arange(0, values.shape[1], size, device=values.device)
        grouped = (name for name in (SCALES, ZERO_POINTS, MINS) if name in self.tensors)
        tensors = {**self.tensors, **{name: self.parameter(name, starts) for name in grouped}}
        return self._replace(tensors=tensors, group_size=size)


def is_block_format(weights: Any) -> bool:
    """Whether Weights, or those of a Layout, are more than `scale * (value - zero_point)`."""
    return bool(weights.codebook or weights.types.keys() & {SUPER_SCALES, MINS})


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
