"""The attributes of a primitive."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from .._core.dtypes import DType
from .._core.errors import InvalidArguments
from .._core.frozen_map import FrozenMap
from .._core.memory_desc import MemoryDesc, require_desc
from .choices import as_flag, one_of
from .post_ops import Glu, PostOp
from .quant import Quant

MAX_POST_OPS = 32
FPMATH_MODES = ("strict", "bf16", "f16", "tf32", "any", "s8")
ACCUMULATION_MODES = ("strict", "relaxed", "any", "f32", "f16", "s32")
CODEBOOK_SIZE = 16
WEIGHTS_ONLY = ("super_scales", "mins", "super_mins", "codebooks")
"""The fields for block formats, which only the weights of a gemm may have."""
_ROUNDED_ARGUMENTS = ("dst", "diff_src", "diff_weights")
_TYPE_RULES = (
    "Scales are floating types of 8 bits or more, zero points any type but e8m0 and s64, and "
    "reductions s32. Mins are as scales; under a super level, both may be integers of up to 8 bits"
)
_DYNAMIC_DEFAULTS = {
    ("scales", "dynamic"): (DType.f32, ()),
    ("zero_points", "dynamic"): (DType.u8, ()),
    ("scales", "dynamic_mx"): (DType.e8m0, (1, 32)),
    ("scales", "dynamic_fp"): (DType.f8_e4m3, (1, 16)),
}


@attrs.frozen(init=False)
class Dropout:
    """Dropout before the post-ops. `mask` describes an optional u8 output with dst's dims.

    Execution takes `dropout_probability`, `dropout_seed` and, with `use_offset`, `dropout_offset`.
    """

    mask: MemoryDesc | None
    use_offset: bool

    def __init__(self, mask: MemoryDesc | None = None, use_offset: bool = False) -> None:
        if mask is not None and require_desc("mask", mask).dtype not in (DType.u8, DType.s8):
            raise InvalidArguments(f"the dropout mask must be u8 or s8, not {mask.dtype}")
        self.__attrs_init__(mask, as_flag("use_offset", use_offset))


@attrs.frozen(init=False)
class Attr:
    """Quantization, post-ops and modes. The mappings are keyed by argument name.

    A stored `q` means `scale * (q - zero_point)`. Weights may have more:
    `super_scale * scale * (codebook[q] - zero_point) + super_min * min`.
    """

    scales: FrozenMap[Quant]
    zero_points: FrozenMap[Quant]
    precomputed_reductions: FrozenMap[Quant]
    post_ops: tuple[PostOp, ...]
    fpmath: str
    accumulation: str
    rounding: FrozenMap[str]
    deterministic: bool
    dropout: Dropout | None
    scratchpad: str
    super_scales: FrozenMap[Quant]
    mins: FrozenMap[Quant]
    super_mins: FrozenMap[Quant]
    codebooks: FrozenMap[tuple[float, ...]]

    def __init__(
        self,
        scales: Mapping[str, Quant] | None = None,
        zero_points: Mapping[str, Quant] | None = None,
        precomputed_reductions: Mapping[str, Quant] | Quant | None = None,
        post_ops: Sequence[PostOp] | None = None,
        fpmath: str | None = None,
        accumulation: str = "strict",
        rounding: Mapping[str, str] | str | None = None,
        deterministic: bool = False,
        dropout: Dropout | bool | None = None,
        scratchpad: str = "library",
        *,
        super_scales: Mapping[str, Quant] | None = None,
        mins: Mapping[str, Quant] | None = None,
        super_mins: Mapping[str, Quant] | None = None,
        codebooks: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(precomputed_reductions, Quant):
            precomputed_reductions = {"src": precomputed_reductions}
        if isinstance(dropout, bool):
            dropout = Dropout() if dropout else None
        if not isinstance(dropout, Dropout | None):
            raise InvalidArguments(f"dropout={dropout!r} must be a dnnpy.Dropout")
        self.__attrs_init__(
            _quants("scales", scales, DType.f32),
            _quants("zero_points", zero_points, DType.s32),
            _quants("precomputed_reductions", precomputed_reductions, DType.s32),
            _post_ops(post_ops),
            _default_fpmath() if fpmath is None else one_of("fpmath", fpmath, FPMATH_MODES),
            one_of("accumulation", accumulation, ACCUMULATION_MODES),
            _rounding(rounding),
            as_flag("deterministic", deterministic),
            dropout,
            one_of("scratchpad", scratchpad, ("library", "user")),
            _quants("super_scales", super_scales, DType.f32),
            _quants("mins", mins, DType.f32),
            _quants("super_mins", super_mins, DType.f32),
            _codebooks(codebooks),
        )
        _check_levels("scales", self.scales, self.super_scales)
        _check_levels("mins", self.mins, self.super_mins)

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in (dict.fromkeys(WEIGHTS_ONLY, FrozenMap[Any]()) | state).items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        # A cache_blob_id is a hash of this text, so fields that came later show only if set.
        fields = self.__getstate__().items()
        shown = (f"{name}={value!r}" for name, value in fields if value or name not in WEIGHTS_ONLY)
        return f"Attr({', '.join(shown)})"


def parameters(attr: Attr) -> Iterator[tuple[str, str, str, Quant]]:
    """Each parameter's name at execution, its field, the argument that it is for, and its Quant."""
    for field in ("scales", "zero_points", "precomputed_reductions", *WEIGHTS_ONLY[:-1]):
        for argument, quant in getattr(attr, field).items():
            yield f"{argument}_{field.removeprefix('precomputed_')}", field, argument, quant


def _default_fpmath() -> str:
    variable = "DNNPY_DEFAULT_FPMATH_MODE"
    return one_of(variable, os.environ.get(variable, "").strip() or "strict", FPMATH_MODES)


def _quants(field: str, given: Any, default_dtype: DType) -> FrozenMap[Quant]:
    if not isinstance(given, Mapping | None) or not all(isinstance(n, str) for n in given or ()):
        raise InvalidArguments(f"{field}={given!r} must map argument names to dnnpy.Quant")
    # The names end up in kernels, so a subclass that prints otherwise, as enums do, becomes a str.
    return FrozenMap(
        (str.__str__(argument), _with_defaults(field, argument, quant, default_dtype))
        for argument, quant in (given or {}).items()
    )


def _with_defaults(field: str, argument: str, quant: Any, default_dtype: DType) -> Quant:
    name = f"{field}[{argument!r}]"
    if not isinstance(quant, Quant):
        raise InvalidArguments(
            f"{name}={quant!r} must be a dnnpy.Quant; the values are given at execution"
        )
    groups = quant.groups
    if quant.mode != "static":
        if argument != "dst" or (field, quant.mode) not in _DYNAMIC_DEFAULTS:
            also = " and zero points" * (quant.mode == "dynamic")
            raise InvalidArguments(f"{name}: mode={quant.mode!r} is only for dst scales{also}")
        default_dtype, default_groups = _DYNAMIC_DEFAULTS[field, quant.mode]
        groups = groups or default_groups
        if quant.dtype not in (None, default_dtype):
            raise InvalidArguments(
                f"{name}: mode={quant.mode!r} makes {default_dtype} {field}, not {quant.dtype}"
                + "; mode='dynamic' makes f32 scales" * (quant.dtype == DType.f32)
            )
    dtype = quant.dtype or default_dtype
    is_wide_float = not dtype.is_integer and dtype.bits >= 8
    is_small_integer = dtype.is_integer and dtype.bits <= 8
    legal = {
        "zero_points": dtype not in (DType.e8m0, DType.s64),
        "precomputed_reductions": dtype == DType.s32,
        "super_scales": is_wide_float,
        "super_mins": is_wide_float,
    }
    if not legal.get(field, is_wide_float or is_small_integer):
        raise InvalidArguments(f"{name}: dtype={dtype} is not allowed. {_TYPE_RULES}")
    if dtype == quant.dtype and groups == quant.groups:
        return quant
    return Quant(quant.mask, groups, dtype, tag=quant.tag, mode=quant.mode)


def _check_levels(field: str, first: FrozenMap[Quant], second: FrozenMap[Quant]) -> None:
    for argument in second.keys() - first.keys():
        raise InvalidArguments(f"super_{field}[{argument!r}] needs {field}[{argument!r}]")
    for argument, quant in first.items():
        if quant.dtype and quant.dtype.is_integer and argument not in second:
            raise InvalidArguments(
                f"{field}[{argument!r}]: dtype={quant.dtype} is not allowed. {_TYPE_RULES}"
            )


def _codebooks(given: Any) -> FrozenMap[tuple[float, ...]]:
    if not isinstance(given, Mapping | None) or not all(isinstance(n, str) for n in given or ()):
        raise InvalidArguments(f"codebooks={given!r} must map argument names to lists of numbers")
    return FrozenMap(
        (str.__str__(argument), _codebook(f"codebooks[{argument!r}]", entries))
        for argument, entries in (given or {}).items()
    )


def _codebook(name: str, entries: Any) -> tuple[float, ...]:
    try:
        with np.errstate(over="ignore"):
            values = np.asarray(entries).astype(np.float32, casting="same_kind")
    except (TypeError, ValueError):
        values = np.empty(0, np.float32)
    if values.shape != (CODEBOOK_SIZE,) or not np.isfinite(values).all():
        raise InvalidArguments(f"{name}={entries!r} must be {CODEBOOK_SIZE} finite f32 numbers")
    return tuple(values.tolist())


def _post_ops(given: Any) -> tuple[PostOp, ...]:
    if not isinstance(given, Sequence | None):
        raise InvalidArguments(f"post_ops={given!r} must be a list of dnnpy.post_ops values")
    chain = tuple(given or ())
    if len(chain) > MAX_POST_OPS:
        raise InvalidArguments(f"post_ops has {len(chain)} entries; the limit is {MAX_POST_OPS}")
    for index, post_op in enumerate(chain):
        if not isinstance(post_op, PostOp):
            raise InvalidArguments(f"post_ops[{index}]={post_op!r} is not from dnnpy.post_ops")
        if index and isinstance(post_op, Glu):
            raise InvalidArguments(f"post_ops[{index}] is a Glu, which must come first")
    return chain


def _rounding(given: Any) -> FrozenMap[str]:
    modes = {"dst": given} if isinstance(given, str) else {} if given is None else given
    if not isinstance(modes, Mapping):
        raise InvalidArguments(f"rounding={given!r} must be a mode, or map arguments to modes")
    return FrozenMap(
        (one_of("the rounded argument", argument, _ROUNDED_ARGUMENTS), "stochastic")
        for argument, mode in modes.items()
        if one_of("rounding", mode, ("environment", "stochastic")) == "stochastic"
    )
