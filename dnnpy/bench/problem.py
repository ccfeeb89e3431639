"""One test case as plain values, which the fill, the reference and the library all work from."""

import itertools
import math
from typing import Any

import attrs

Dims = tuple[int, ...]


class Skip(Exception):
    """The case is invalid or out of scope. The reason holds no value, so skips can be tallied."""


def require(condition: object, rule: str) -> None:
    if not condition:
        raise Skip(f"invalid: {rule}")


def out_of_scope(what: str) -> Skip:
    return Skip(f"out of scope: {what}")


@attrs.frozen
class Tensor:
    dims: Dims
    dtype: str
    tag: str | None  # in letters, or "any"; None when there are strides
    strides: Dims | None = None
    runtime_mask: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.dims)


@attrs.frozen
class Quant:
    """Scales, zero points or reductions of one argument. `mask` is a policy until resolved."""

    arg: str
    mask: int | str
    dtype: str
    value: float | None = None
    groups: Dims = ()
    mode: str = "static"
    on_host: bool = False


@attrs.frozen
class Operand:
    """The tensor that a post-op reads, before dst's shape is known."""

    dtype: str
    mask: int | str = 0
    tag: str = "any"
    strides: Dims | None = None


@attrs.frozen
class PostOp:
    kind: str  # sum, eltwise, binary, select, prelu, or a kind that is out of scope
    alg: str = ""
    alpha: float = 0.0  # sum: the scale
    beta: float = 0.0  # sum: the zero point
    dtype: str | None = None  # sum: how dst's old bits are read
    operand: Operand | None = None
    condition: Operand | None = None


@attrs.frozen
class Dropout:
    probability: float
    seed: int = 0
    tag: str = "any"
    offset: int = 0
    on_host: bool = False


@attrs.frozen
class Groups:
    """How a grouped matmul divides an axis of src: 0 is M, and 1 is K."""

    axis: int
    sizes: Dims

    @property
    def ends(self) -> list[int]:
        return list(itertools.accumulate(self.sizes))


@attrs.frozen
class Problem:
    """`tensors` holds every tensor argument under the name that `execute` takes."""

    kind: str
    tensors: dict[str, Tensor]
    result: str = "dst"
    alg: str = ""
    alpha: float = 0.0
    beta: float = 0.0
    axis: int = 0
    in_place: str | None = None  # the input whose memory is also the result's
    implicit_dst: bool = False  # concat: the library is given no dst descriptor
    scales: dict[str, Quant] = attrs.Factory(dict)
    zero_points: dict[str, Quant] = attrs.Factory(dict)
    reductions: dict[str, Quant] = attrs.Factory(dict)
    post_ops: tuple[PostOp, ...] = ()
    dropout: Dropout | None = None
    stochastic: dict[str, int] = attrs.Factory(dict)  # the seed of each argument so rounded
    fpmath: str = "strict"
    accumulation: str = "strict"
    deterministic: bool = False
    scratchpad: str = "library"
    groups: Groups | None = None
    settings: dict[str, Any] = attrs.Factory(dict)  # a layer's, as its descriptor names them

    @property
    def dynamic(self) -> Quant | None:
        """The dst scales, if the primitive computes them."""
        scales = self.scales.get("dst")
        return scales if scales and scales.mode != "static" else None

    @property
    def outputs(self) -> list[str]:
        extra = [name for name in ("diff_bias", "dropout_mask") if name in self.tensors]
        return [self.result, *extra, *(["dst_scales"] if self.dynamic else [])]

    @property
    def row_groups(self) -> Groups | None:
        return self.groups if self.groups and self.groups.axis == 0 else None

    @property
    def sources(self) -> list[str]:
        """src_0, src_1 and so on, of a concat or a binary."""
        return [name for name in self.tensors if name.removeprefix("src_").isdigit()]

    @property
    def plain(self) -> bool:
        """Whether nothing happens to a value between the operation and its conversion."""
        steps = self.scales or self.zero_points or self.post_ops or self.dropout
        return not steps and "bias" not in self.tensors

    def factors(self) -> tuple[str, str, int]:
        """The two tensors that a product multiplies, and how many terms each sum has."""
        left, right, summed = PRODUCTS[self.kind]
        if self.kind in CONVOLUTIONS:  # The last axes of the weights, with or without groups.
            return (
                left,
                right,
                math.prod(self.tensors[right].dims[1 - len(self.tensors[left].dims) :]),
            )
        return left, right, math.prod(self.tensors[left].dims[summed])


CONVOLUTIONS = ("conv", "deconv")
LAYERS = ("pool", "resampling", "reduction", "lnorm", "gnorm", "softmax")
PRODUCTS = {
    **dict.fromkeys(CONVOLUTIONS, ("src", "weights", slice(0))),
    "matmul": ("src", "weights", slice(-1, None)),
    "fc": ("src", "weights", slice(1, None)),
    "fc_backward_data": ("diff_dst", "weights", slice(1, None)),
    "fc_backward_weights": ("diff_dst", "src", slice(0, 1)),
}
