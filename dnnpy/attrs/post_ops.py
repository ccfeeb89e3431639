"""Operations fused onto a primitive's result. They run in f32, in order, on the value `x`."""

import math
from collections.abc import Sequence
from typing import Any

import attrs

from .._core.dtypes import DType, as_dtype
from .._core.errors import InvalidArguments
from .._core.memory_desc import MemoryDesc, require_desc
from .choices import as_real, one_of
from .quant import as_mask

DST_TWIN = "_use_dst_for_bwd"
_ELTWISE = (
    "abs clip clip_v2 elu erf exp gelu_erf gelu_tanh hardsigmoid hardswish linear log logistic "
    "mish pow relu round soft_relu sqrt square swish tanh"
).split()
_WITH_TWINS = ("clip_v2", "elu", "exp", "logistic", "relu", "sqrt", "tanh")
ELTWISE_ALGS = (*_ELTWISE, *(alg + DST_TWIN for alg in _WITH_TWINS))
BINARY_ALGS = ("add", "sub", "mul", "div", "min", "max", "eq", "ne", "lt", "le", "gt", "ge")

_BY_BITS = float.hex
"""These numbers are compiled in, so caches must tell -0.0 from 0.0, which `==` does not."""


@attrs.frozen(init=False)
class Eltwise:
    """`x = alg(x)`. As in oneDNN, `alpha` and `beta` default to 0: SiLU is swish with alpha 1."""

    alg: str
    alpha: float = attrs.field(eq=_BY_BITS)
    beta: float = attrs.field(eq=_BY_BITS)

    def __init__(self, alg: str, alpha: float = 0.0, beta: float = 0.0) -> None:
        alg = one_of("alg", alg, ELTWISE_ALGS, "eltwise_")
        alpha, beta = as_real("alpha", alpha), as_real("beta", beta)
        if alg.startswith("clip") and alpha > beta:
            raise InvalidArguments(f"{alg} needs alpha <= beta, but alpha={alpha}, beta={beta}")
        if alg == "soft_relu" and alpha == 0:
            raise InvalidArguments("soft_relu divides by alpha, so alpha=0 is not allowed")
        if alg in ("relu" + DST_TWIN, "elu" + DST_TWIN) and alpha < 0:
            raise InvalidArguments(f"{alg} needs alpha >= 0, but alpha={alpha}")
        self.__attrs_init__(alg, alpha, beta)


@attrs.frozen(init=False)
class Binary:
    """`x = x alg operand`. The operand has dst's rank, and each extent is 1 or dst's."""

    alg: str
    desc: MemoryDesc

    def __init__(self, alg: str, desc: MemoryDesc) -> None:
        self.__attrs_init__(one_of("alg", alg, BINARY_ALGS, "binary_"), require_desc("desc", desc))


@attrs.frozen(init=False)
class Sum:
    """`x += scale * (old_dst - zero_point)`. `dtype` reinterprets the bits of the old dst.

    With `scale=RUNTIME`, each call gives it as the argument `post_op_<index>_scale`.
    """

    scale: float = attrs.field(eq=_BY_BITS)
    zero_point: float = attrs.field(eq=_BY_BITS)
    dtype: DType | None

    def __init__(self, scale: float = 1.0, zero_point: float = 0, dtype: Any = None) -> None:
        self.__attrs_init__(
            as_real("scale", scale),
            as_real("zero_point", zero_point),
            None if dtype is None else as_dtype(dtype),
        )


@attrs.frozen(init=False)
class Prelu:
    """`x = x > 0 ? x : x * w`. `w` is f32, varies along `mask`, and has axis 1 innermost."""

    mask: int

    def __init__(self, mask: int = 0, *, axes: Sequence[int] | None = None) -> None:
        self.__attrs_init__(as_mask(mask, axes))


@attrs.frozen(init=False)
class Select:
    """`x = cond != 0 ? x : operand`. Both tensors may broadcast."""

    desc: MemoryDesc
    cond: MemoryDesc

    def __init__(self, desc: MemoryDesc, cond: MemoryDesc) -> None:
        self.__attrs_init__(require_desc("desc", desc), require_desc("cond", cond))


@attrs.frozen(init=False)
class Glu:
    """`x[j] = alg(x[2j]) * x[2j + 1]` along N, so dst has half the columns of weights and bias.

    It is for matmul and fully connected layers, and comes first. `alg`, `alpha` and `beta` are
    Eltwise's: SwiGLU is `Glu("swish", 1)`. The gate is first capped at `limit`, and the other value
    clipped to it either way and raised by `shift`. gpt-oss has a limit of 7 and a shift of 1.
    """

    alg: str
    alpha: float = attrs.field(eq=_BY_BITS)
    beta: float = attrs.field(eq=_BY_BITS)
    limit: float
    shift: float

    def __init__(
        self,
        alg: str,
        alpha: float = 0.0,
        beta: float = 0.0,
        *,
        limit: float = math.inf,
        shift: float = 0.0,
    ) -> None:
        if (limit := as_real("limit", limit)) < 0:
            raise InvalidArguments(f"limit={limit} must be at least 0")
        gate = Eltwise(alg, alpha, beta)
        self.__attrs_init__(gate.alg, gate.alpha, gate.beta, limit, as_real("shift", shift))


PostOp = Eltwise | Binary | Sum | Prelu | Select | Glu


def glu_of(post_ops: Sequence[PostOp]) -> Glu | None:
    return post_ops[0] if post_ops and isinstance(post_ops[0], Glu) else None
