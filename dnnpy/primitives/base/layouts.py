"""What the layers share: layouts for `any`, and putting axes in the order that kernels like."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from ..._codegen.problem import MAX_INDEX
from ..._codegen.view import View
from ..._core.errors import InvalidArguments
from ..._core.extents import Dims, as_integer
from ..._core.frozen_map import FrozenMap
from ..._core.memory_desc import MemoryDesc, admits, layout_of, require_desc, with_axes, with_dtype
from ...attrs.attr import Attr
from .side_views import Descs, broadcast_view, dst_mode, side_views

Views = Mapping[str, View]


def output_like(name: str, source: MemoryDesc, given: MemoryDesc | None) -> MemoryDesc:
    """An absent output has the dims and type of its source, and layout `any`."""
    if given is None:
        return MemoryDesc(require_desc(name, source).dims, source.dtype, "any")
    return given


def laid_out_like(desc: MemoryDesc, models: Iterable[MemoryDesc]) -> MemoryDesc:
    """Resolves `any` to the order and blocks of the first model with its dims, or to row-major."""
    if not desc.is_any:
        return desc
    tags = (model.tag for model in models if model.dims == desc.dims and not model.is_any)
    return MemoryDesc(desc.dims, desc.dtype, next(tags, None))


def same_shape_views(descs: Descs, sources: Sequence[str], output: str) -> dict[str, View]:
    """Views of tensors that all have one shape."""
    views = {}
    for name in (*sources, output):
        if descs[name].dims != descs[sources[0]].dims:
            raise InvalidArguments(
                f"{sources[0]} has dims {descs[sources[0]].dims} and {name} {descs[name].dims}: "
                "they must be equal"
            )
        desc = laid_out_like(descs[name], (descs[other] for other in (*sources, output)))
        views[name] = View.of(name, desc, written=name == output)
    return views


def with_side_views(
    attr: Attr, views: Views, descs: Descs, quantized: Iterable[str], dst: str = "dst"
) -> dict[str, View]:
    """Adds the views that `attr` calls for. Those with layout `any` follow dst."""
    sides = side_views(attr, views, descs, quantized, dst)
    return dict(views) | {
        name: attrs.evolve(view, desc=laid_out_like(view.desc, [views[dst].desc]))
        for name, view in sides.items()
    }


def problem_fields(attr: Attr, views: Views) -> dict[str, Any]:
    return {"views": FrozenMap(views), "post_ops": attr.post_ops, "dst_mode": dst_mode(attr)}


def checked_axis(name: str, axis: int, dims: Dims) -> int:
    """`axis` counted from the front."""
    if not -len(dims) <= as_integer(name, axis) < len(dims):
        raise InvalidArguments(f"{name}={axis} is not an axis of src, whose dims are {dims}")
    return axis % len(dims)


def depends_on_axis_order(attr: Attr) -> bool:
    """Random draws go by the row-major index, and dynamic scales by the last two axes."""
    return bool(attr.dropout or attr.rounding) or dst_mode(attr) != "static"


def transposed(views: Views, order: Sequence[int]) -> dict[str, View]:
    return {
        name: attrs.evolve(
            view,
            desc=with_axes(view.desc, [view.axes[axis] for axis in order]),
            extents=tuple(view.extents[axis] for axis in order),
            groups=tuple(view.groups[axis] for axis in order),
        )
        for name, view in views.items()
    }


def in_memory_order(views: Views) -> Views:
    """For elementwise work on static views: the same elements, walked as dst stores them."""
    dst = views["dst"].desc
    varying = [view for view in views.values() if math.prod(view.desc.dims) != 1]
    is_one_run = (
        layout_of(dst).is_dense
        and not layout_of(dst).is_padded
        and math.prod(dst.dims) <= MAX_INDEX
    )
    if is_one_run and all(admits(with_dtype(view.desc, dst.dtype), dst) for view in varying):
        return {name: _flattened(view) for name, view in views.items()}

    def innermost_stride(axis: int) -> float:
        return min((digit.stride for digit in layout_of(dst).axes[axis].digits), default=math.inf)

    return transposed(views, sorted(range(len(dst.dims)), key=innermost_stride, reverse=True))


def _flattened(view: View) -> View:
    desc = MemoryDesc((math.prod(view.desc.dims),), view.dtype)
    return attrs.evolve(view, desc=desc, extents=(math.prod(view.extents),), groups=(1,))


def index_view(name: str, extents: Dims) -> View:
    """One s32 value, which a call may give as a Python number."""
    return broadcast_view(name, MemoryDesc((1,) * len(extents), "s32"), extents)
