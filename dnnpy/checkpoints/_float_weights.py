"""Weights that are not quantized, with the interface of those that are."""

from typing import Any

import attrs
import numpy as np

from .. import InvalidArguments, MemoryDesc
from ._checks import FLOATS, Array, tensor
from ._layer_weights import LayerWeights


@attrs.frozen(eq=False, repr=False)
class FloatWeights(LayerWeights):
    """A layer's float `values` [OC, IC], which `upload` stores as `dtype`: by default their own."""

    values: Array
    dtype: Any = None
    bias: Array | None = attrs.field(default=None, kw_only=True)
    input_order: None = attrs.field(default=None, init=False)

    def __attrs_post_init__(self) -> None:
        shape: Any = getattr(self.values, "shape", ())  # Pruning can leave an extent of 0.
        tensor("values", self.values, FLOATS, shape if len(shape) == 2 else ("OC", "IC"))
        dtype = MemoryDesc((1,), self.values.dtype if self.dtype is None else self.dtype).dtype
        if dtype.numpy not in FLOATS:
            raise InvalidArguments(
                f"dtype={self.dtype!r} must be f32, f16, bf16 or f64; quantize() makes integers"
            )
        object.__setattr__(self, "dtype", dtype)
        if self.bias is not None:
            tensor("bias", self.bias, FLOATS, shape[:1])

    @property
    def desc(self) -> MemoryDesc:
        return MemoryDesc(self.values.shape, self.dtype, "any")

    def dequantize(self) -> Array:
        return self.values.astype(self.dtype.numpy).astype(np.float32)

    def __repr__(self) -> str:
        return f"<FloatWeights {self.dtype} {list(self.shape)}{', bias' * (self.bias is not None)}>"
