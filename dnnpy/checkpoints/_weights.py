"""The value that the quantizer and every importer return."""

from typing import Any

import attrs
import numpy as np

from .. import Attr, DType, InvalidArguments, MemoryDesc, Quant
from ._checks import FLOATS, Array, ceil_div, count, finite, group_length, tensor
from ._layer_weights import PARAMETERS, LayerWeights, parameters_of

FP8 = (DType.f8_e4m3.numpy, DType.f8_e5m2.numpy)
_INTEGERS = tuple(DType(name).numpy for name in ("u4", "s4", "u8", "s8"))
_VALUE_TYPES = (*_INTEGERS, DType.f4_e2m1.numpy, *FP8)
_SCALE_TYPES = (*FLOATS, DType.e8m0.numpy, *FP8)


@attrs.frozen(eq=False, repr=False)
class QuantizedWeights(LayerWeights):
    """A layer's weights on the host: `weight[o, i] = (values[o, i] - zero_point) * scale`.

    `values` are [OC, IC], one per element. `scales` and `zero_points` have a column for each
    `group_size` inputs; the last group may be partial, and None means one group. `bias` is [OC].
    With an `input_order`, the layer's src must be `x[..., input_order]`.

    `mins`, the two super levels and `codebook` mean what they do in an Attr. `mins` are grouped as
    the scales, and the super levels by `super_group_size`. All have a row for each `group_rows`
    outputs. `accumulation` is what `attr()` asks for.
    """

    values: Array
    scales: Array
    zero_points: Array | None = None
    group_size: int = attrs.field(default=None, kw_only=True)
    bias: Array | None = attrs.field(default=None, kw_only=True)
    input_order: Array | None = attrs.field(default=None, kw_only=True)
    super_scales: Array | None = attrs.field(default=None, kw_only=True)
    mins: Array | None = attrs.field(default=None, kw_only=True)
    super_mins: Array | None = attrs.field(default=None, kw_only=True)
    super_group_size: int = attrs.field(default=None, kw_only=True)
    group_rows: int = attrs.field(default=1, kw_only=True)
    codebook: Any = attrs.field(default=None, kw_only=True)
    accumulation: str = attrs.field(default="strict", kw_only=True)

    def __attrs_post_init__(self) -> None:
        outputs, columns = tensor("values", self.values, _VALUE_TYPES, ("OC", "IC")).shape
        for size in ("group_size", "super_group_size"):
            object.__setattr__(self, size, group_length(getattr(self, size), columns))
        rows = ceil_div(outputs, count("group_rows", self.group_rows))
        for field, array in ({"scales": self.scales} | parameters_of(self)).items():
            types = _SCALE_TYPES
            if field == "zero_points":
                types = (*_INTEGERS, *FLOATS)
            elif getattr(self, f"super_{field}", None) is not None:
                types += _INTEGERS
            finite(field, tensor(field, array, types, (rows, ceil_div(columns, self._run(field)))))
        if self.bias is not None:
            tensor("bias", self.bias, FLOATS, (outputs,))
        if self.input_order is not None:
            order = tensor("input_order", self.input_order, (np.int32, np.int64), (columns,))
            if order.min() < 0 or order.max() >= columns or not np.bincount(order).all():
                raise InvalidArguments("input_order must name every input, from 0, at least once")
        if self.codebook is not None:
            tensor("values, with a codebook,", self.values, (DType.u4.numpy,), ("OC", "IC"))
            codebooks = Attr(codebooks={"weights": self.codebook}).codebooks
            object.__setattr__(self, "codebook", codebooks["weights"])
        self.attr()

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for field in attrs.fields(QuantizedWeights):  # An earlier release had fewer.
            object.__setattr__(self, field.name, state.get(field.name, field.default))

    @property
    def desc(self) -> MemoryDesc:
        return MemoryDesc(self.values.shape, self.values.dtype, "any")

    def attr(self, **settings: Any) -> Attr:
        given = super().attr(**settings)
        ours: dict[str, Any] = {field: self._quant(field) for field in parameters_of(self)}
        if self.codebook:
            ours["codebooks"] = self.codebook
        for field, own in ours.items():
            settings[field] = {"weights": own, **getattr(given, field)}
            if settings[field]["weights"] != own:
                raise InvalidArguments(
                    f"{field}['weights'] is {settings[field]['weights']}, but these weights "
                    f"have {own}: leave it out"
                )
        return Attr(**{"accumulation": self.accumulation, **settings})

    def dequantize(self) -> Array:
        outputs, columns = self.values.shape

        def spread(field: str) -> Array:
            array: Array = getattr(self, field).astype(np.float32)
            array = array.repeat(min(self.group_rows, outputs), 0)[:outputs]
            return array.repeat(self._run(field), 1)[:, :columns]

        def both_levels(field: str) -> Array:
            has_super = getattr(self, f"super_{field}") is not None
            return spread(f"super_{field}") * spread(field) if has_super else spread(field)

        if self.codebook:
            weights = np.array(self.codebook, np.float32)[self.values.astype(np.uint8)]
        else:
            weights = self.values.astype(np.float32)
        if self.zero_points is not None:
            weights -= spread("zero_points")
        weights *= both_levels("scales")
        if self.mins is not None:
            weights += both_levels("mins")
        if self.input_order is None:
            return np.asarray(weights)
        by_input = np.argsort(self.input_order)
        starts = np.searchsorted(self.input_order[by_input], np.arange(self.shape[1]))
        return np.add.reduceat(weights[:, by_input], starts, axis=1)

    def __repr__(self) -> str:
        extras = (*PARAMETERS[1:], "codebook", "bias", "input_order")
        present = "".join(f", {name}" for name in extras if getattr(self, name) is not None)
        rows = f"{self.group_rows}x" * (self.group_rows > 1)
        return (
            f"<QuantizedWeights {self.desc.dtype} {list(self.shape)}, "
            f"groups of {rows}{self.group_size}{present}>"
        )

    def _run(self, field: str) -> int:
        """How many inputs share one of its values."""
        return self.super_group_size if field.startswith("super_") else self.group_size

    def _quant(self, field: str) -> Quant:
        array = getattr(self, field)
        if array.shape[1] == 1 and self.group_rows == 1:
            return Quant(axes=(0,), dtype=array.dtype, tag="any")
        groups = (self.group_rows, self._run(field))
        return Quant(axes=(0, 1), groups=groups, dtype=array.dtype, tag="any")


def per_output(weights: QuantizedWeights) -> QuantizedWeights:
    """The same weights, with a row of each parameter for every output."""
    if weights.group_rows == 1:
        return weights
    rows = np.arange(len(weights.values)) // weights.group_rows
    arrays: dict[str, Any] = {name: array[rows] for name, array in parameters_of(weights).items()}
    return attrs.evolve(weights, **arrays, group_rows=1)


def split_experts(weights: QuantizedWeights, experts: int) -> list[QuantizedWeights]:
    """Equal runs of the outputs, which share their arrays with `weights`."""
    arrays = {"values": weights.values, "bias": weights.bias, **parameters_of(weights)}
    parts: dict[str, Any] = {n: np.split(a, experts) for n, a in arrays.items() if a is not None}
    return [attrs.evolve(weights, **{n: a[i] for n, a in parts.items()}) for i in range(experts)]
