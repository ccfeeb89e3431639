"""How a scale, a zero point or a precomputed reduction varies over its argument."""

from collections.abc import Sequence
from typing import Any

import attrs

from .._core.dtypes import DType, as_dtype
from .._core.errors import InvalidArguments
from .._core.extents import Dims, as_integer, as_integers, ceil_div
from .._core.memory_desc import MAX_RANK, MemoryDesc
from .choices import one_of

MODES = ("static", "dynamic", "dynamic_mx", "dynamic_fp")


@attrs.frozen(init=False)
class Quant:
    """A parameter that varies along the axes in `mask` (bit 0 is the outermost), or `axes`.

    `groups` gives, for the argument's last two axes, how many elements share one value; a last
    group may be partial. `dtype` defaults to f32 for scales and s32 otherwise. The parameter's
    tensor has the argument's rank and is row-major, unless `tag` says otherwise. A dynamic `mode`
    makes a dst scale or zero point an output.
    """

    mask: int
    groups: Dims
    dtype: DType | None
    tag: str | None
    mode: str

    def __init__(
        self,
        mask: int = 0,
        groups: Sequence[int] | None = None,
        dtype: Any = None,
        *,
        axes: Sequence[int] | None = None,
        tag: str | None = None,
        mode: str = "static",
    ) -> None:
        sizes = () if groups is None else as_integers("groups", groups)
        if len(sizes) not in (0, 2) or min(sizes, default=1) < 1:
            raise InvalidArguments(
                f"groups={sizes} must be two sizes of at least 1, for the last two axes"
            )
        if not isinstance(tag, str | None):
            raise InvalidArguments(f"tag={tag!r} must be a string")
        mask = as_mask(mask, axes)
        if mask == 0 and max(sizes, default=1) > 1:
            raise InvalidArguments(f"groups={sizes} need a mask, but mask=0 is a single value")
        self.__attrs_init__(
            mask,
            sizes,
            None if dtype is None else as_dtype(dtype),
            tag,
            one_of("mode", mode, (*MODES, "static_sazp")).removesuffix("_sazp"),
        )


def group_sizes(quant: Quant, rank: int) -> Dims:
    return ((1,) * rank + quant.groups)[-rank:] if rank else ()


def parameter_desc(quant: Quant, name: str, dims: Dims) -> MemoryDesc:
    """The tensor of parameter `name`, for an argument with these dims."""
    check_mask(name, quant.mask, dims)
    if len(dims) < 2 and quant.groups and quant.groups[0] > 1:
        raise InvalidArguments(f"{name}: groups={quant.groups} need two axes, not dims {dims}")
    extents = []
    for axis, (extent, group) in enumerate(zip(dims, group_sizes(quant, len(dims)), strict=True)):
        varies = quant.mask >> axis & 1
        if group > 1 and not varies:
            raise InvalidArguments(
                f"{name}: groups={quant.groups} split axis {axis}, but mask={quant.mask:#b} "
                f"lacks its bit {1 << axis:#b}"
            )
        extents.append(ceil_div(extent, group) if varies else 1)
    try:
        return MemoryDesc(extents, quant.dtype, quant.tag)
    except InvalidArguments as error:
        raise InvalidArguments(f"{name}: {error}") from None


def as_mask(mask: Any, axes: Sequence[int] | None) -> int:
    bits = as_integer("mask", mask)
    if axes is not None:
        indices = as_integers("axes", axes)
        if bits:
            raise InvalidArguments(f"mask={bits} and axes={indices}: give only one")
        if not all(0 <= axis < MAX_RANK for axis in indices):
            raise InvalidArguments(f"axes={indices} must each be from 0 to {MAX_RANK - 1}")
        bits = sum(1 << axis for axis in set(indices))
    if bits < 0:
        raise InvalidArguments(f"mask={bits} must be at least 0")
    return bits


def check_mask(name: str, mask: int, dims: Dims) -> None:
    if mask >> len(dims):
        raise InvalidArguments(
            f"{name}: mask={mask} ({mask:#b}) names axis {mask.bit_length() - 1}, but the "
            f"argument has dims {dims}"
        )
