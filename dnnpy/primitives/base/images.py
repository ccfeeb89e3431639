"""What the layers on [N, C, space...] tensors share, with the reduction."""

import math

from ..._core.errors import InvalidArguments, Unimplemented
from ..._core.extents import RUNTIME, Dims, format_dims
from ..._core.memory_desc import MemoryDesc, layout_of
from ..._core.tags import AXIS_LETTERS
from ...attrs.attr import Attr
from .layouts import depends_on_axis_order


def channels_last(rank: int) -> Dims:
    return (0, *range(2, rank), 1)


def laid_out_alike(src: MemoryDesc, dst: MemoryDesc, default: Dims) -> tuple[MemoryDesc, ...]:
    """Resolves `any` to the other tensor's layout, or else to the axis order `default`.

    Blocks along an axis whose extent changes are not taken over.
    """
    model = dst if src.is_any else src
    tag = "".join(AXIS_LETTERS[axis] for axis in default) if model.is_any else model.tag
    axes = zip(layout_of(model).axes, src.dims, dst.dims, strict=True)
    if any(axis.blocks and before != after for axis, before, after in axes):
        tag = tag[: len(default)].lower()
    return tuple(MemoryDesc(d.dims, d.dtype, tag) if d.is_any else d for d in (src, dst))


def memory_order(desc: MemoryDesc) -> list[int]:
    """The axes from the outermost to the innermost. Those that do not move come first."""

    def stride(axis: int) -> tuple[bool, float]:
        strides = [digit.stride for digit in layout_of(desc).axes[axis].digits]
        known = [each for each in strides if each not in (0, RUNTIME)]
        return desc.dims[axis] == 1, min(known, default=math.inf)

    return sorted(range(len(desc.dims)), key=stride, reverse=True)


def has_channels_inside(desc: MemoryDesc) -> bool:
    return memory_order(desc)[-1] == 1


def require_any_order(attr: Attr) -> None:
    if depends_on_axis_order(attr):
        raise Unimplemented(
            "this primitive takes no dropout, stochastic rounding or dynamic scales"
        )


def check_images(src: MemoryDesc, dst: MemoryDesc) -> None:
    if not 3 <= len(src.dims) == len(dst.dims) <= 5:
        raise InvalidArguments(
            f"src has dims {src.dims} and dst {dst.dims}: both must be [N, C] and 1 to 3 more"
        )
    if src.dims[:2] != dst.dims[:2]:
        raise InvalidArguments(f"src has dims {src.dims} and dst {dst.dims}: N and C must be equal")


def keyed(**values: int) -> str:
    """As in benchdnn's problems: mb2ic8."""
    return "".join(f"{key}{format_dims([value])}" for key, value in values.items())


def spatial_letters(dims: Dims) -> str:
    return "dhw"[5 - len(dims) :]
