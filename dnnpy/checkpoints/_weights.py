"""The value that the quantizer and every importer return."""

from typing import Any

import attrs
import numpy as np

from .. import Attr, DType, InvalidArguments, MemoryDesc, Quant
from ._checks import FLOATS, Array, ceil_div, finite, group_length, tensor
from ._layer_weights import LayerWeights

_INTEGERS = tuple(DType(name).numpy for name in ("u4", "s4", "u8", "s8"))
_VALUE_TYPES = (*_INTEGERS, DType.f4_e2m1.numpy)
_SCALE_TYPES = (*FLOATS, DType.e8m0.numpy)


@attrs.frozen(eq=False, repr=False)
class QuantizedWeights(LayerWeights):
    """A layer's weights on the host: `weight[o, i] = (values[o, i] - zero_point) * scale`.

    `values` are [OC, IC], one per element. `scales` and `zero_points` have a column for each
    `group_size` inputs; the last group may be partial, and None means one group. `bias` is [OC].
    With an `input_order`, the layer's src must be `x[..., input_order]`.
    """

    values: Array
    scales: Array
    zero_points: Array | None = None
    group_size: int = attrs.field(default=None, kw_only=True)
    bias: Array | None = attrs.field(default=None, kw_only=True)
    input_order: Array | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        outputs, columns = tensor("values", self.values, _VALUE_TYPES, ("OC", "IC")).shape
        object.__setattr__(self, "group_size", group_length(self.group_size, columns))
        shape = (outputs, ceil_div(columns, self.group_size))
        finite("scales", tensor("scales", self.scales, _SCALE_TYPES, shape))
        if self.zero_points is not None:
            types = (*_INTEGERS, *FLOATS)
            finite("zero_points", tensor("zero_points", self.zero_points, types, shape))
        if self.bias is not None:
            tensor("bias", self.bias, FLOATS, (outputs,))
        if self.input_order is not None:
            order = tensor("input_order", self.input_order, (np.int32, np.int64), (columns,))
            if order.min() < 0 or order.max() >= columns or not np.bincount(order).all():
                raise InvalidArguments("input_order must name every input, from 0, at least once")

    @property
    def desc(self) -> MemoryDesc:
        return MemoryDesc(self.values.shape, self.values.dtype, "any")

    def attr(self, **settings: Any) -> Attr:
        given = super().attr(**settings)
        for field, array in (("scales", self.scales), ("zero_points", self.zero_points)):
            if array is not None:
                own = self._quant(array)
                settings[field] = {"weights": own, **getattr(given, field)}
                if settings[field]["weights"] != own:
                    raise InvalidArguments(
                        f"{field}['weights'] is {settings[field]['weights']}, but these weights "
                        f"have {own}: leave it out"
                    )
        return Attr(**settings)

    def dequantize(self) -> Array:
        group = np.arange(self.values.shape[1]) // self.group_size
        weights = self.values.astype(np.float32)
        if self.zero_points is not None:
            weights -= self.zero_points.astype(np.float32)[:, group]
        weights *= self.scales.astype(np.float32)[:, group]
        if self.input_order is None:
            return weights
        by_input = np.argsort(self.input_order)
        starts = np.searchsorted(self.input_order[by_input], np.arange(self.shape[1]))
        return np.add.reduceat(weights[:, by_input], starts, axis=1)

    def __repr__(self) -> str:
        extras = ("zero_points", "bias", "input_order")
        present = "".join(f", {name}" for name in extras if getattr(self, name) is not None)
        return (
            f"<QuantizedWeights {self.desc.dtype} {list(self.shape)}, "
            f"groups of {self.group_size}{present}>"
        )

    def _quant(self, array: Array) -> Quant:
        if array.shape[1] == 1:
            return Quant(axes=(0,), dtype=array.dtype, tag="any")
        return Quant(axes=(0, 1), groups=(1, self.group_size), dtype=array.dtype, tag="any")
