"""Gather and scatter: copies along one axis, to or from places that are read from the device."""

import functools
from typing import ClassVar

from .._codegen.view import View
from .._core.axes import UNIT, LayoutError, merge
from .._core.dtypes import DType
from .._core.errors import InvalidArguments, Unimplemented
from .._core.extents import RUNTIME, as_integer, format_dims
from .._core.frozen_map import FrozenMap
from .._core.memory_desc import MemoryDesc, with_axes
from .._runtime.engine import Engine
from ..gpu.generic.elementwise.indexed import (
    GATHER,
    SCATTER,
    GatherProblem,
    IndexedProblem,
    ScatterProblem,
)
from .base import layouts
from .base.descriptor import Descriptor, Work
from .base.dispatch import Kernels
from .base.layouts import Views
from .base.side_views import Descs


class _IndexedDesc(Descriptor):
    _problem: ClassVar[type[IndexedProblem]]
    _kernels: ClassVar[Kernels]

    def __init__(
        self,
        engine: Engine,
        src: MemoryDesc,
        indices: MemoryDesc,
        dst: MemoryDesc,
        axis: int = 0,
        *,
        impl: str | None = None,
    ) -> None:
        self._axis = as_integer("axis", axis)
        descs = {"src": src, "indices": indices, "dst": dst}
        super().__init__(engine, descs, None, impl, self._axis)

    def _views(self, descs: Descs) -> dict[str, View]:
        src, indices, dst = (descs[name] for name in ("src", "indices", "dst"))
        if indices.dtype not in (DType.s32, DType.s64):
            raise InvalidArguments(f"indices is {indices.dtype}, but must be s32 or s64")
        if src.dtype != dst.dtype:
            raise InvalidArguments(f"src is {src.dtype} and dst {dst.dtype}: they must be equal")
        if dst.dtype.bits == 4:
            raise Unimplemented(f"dst is {dst.dtype}, but a {self._kind} moves whole bytes")
        name, indexed = self._problem.walked, descs[self._problem.indexed].dims
        walked, axis = descs[name].dims, layouts.checked_axis("axis", self._axis, indexed)
        end = axis + len(indices.dims)
        others = (*walked[:axis], *walked[end:]), (*indexed[:axis], *indexed[axis + 1 :])
        if len(walked) < end or others[0] != others[1]:
            raise InvalidArguments(
                f"src has dims {src.dims} and dst {dst.dims}: only axis {axis} may differ, where "
                f"{name} has the dims of indices, {indices.dims}"
            )
        for place, counts in enumerate(zip(walked[axis:end], indices.dims, strict=True), axis):
            if RUNTIME not in counts and counts[0] != counts[1]:
                raise InvalidArguments(
                    f"axis {place} of {name} has {counts[0]} entries, but indices has {counts[1]}"
                )
        return {
            name: View.of(name, layouts.laid_out_like(descs[name], ()), written=name == "dst")
            for name in ("src", "indices", "dst")
        }

    def _work(self, views: Views) -> Work:
        axis, rank = self._first_axis(), len(views["indices"].extents)
        firsts = {self._problem.walked: axis, "indices": 0}
        views = {**views, **{name: _joined(views[name], at, rank) for name, at in firsts.items()}}
        order = list(range(len(views["src"].extents)))
        is_last = axis == order[-1]
        if not is_last:
            order.insert(-1, order.pop(axis))
        tensors = layouts.transposed({name: views[name] for name in ("src", "dst")}, order)
        problem = self._problem(views=FrozenMap({**views, **tensors}), axis=-1 if is_last else -2)
        return [(self._kernels, problem)]

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        dims = ":".join(format_dims(descs[name].dims) for name in ("src", "dst"))
        return f"axis:{self._first_axis()}", dims

    def _first_axis(self) -> int:
        return self._axis % len(self._given[self._problem.indexed].dims)


class GatherDesc(_IndexedDesc):
    """`dst[i] = src[indices[i]]` along `axis`. An index outside src, or below 0, gives zeros.

    `indices` is s32 or s64, of any rank. dst has its dims in place of `axis`.
    """

    _kind = "gather"
    _problem, _kernels = GatherProblem, GATHER


class ScatterDesc(_IndexedDesc):
    """`dst[indices[i]] = src[i]` along `axis`; the rest of dst is kept.

    An index outside dst, or below 0, is skipped. Where indices repeat, each element gets any one of
    its values.
    """

    _kind = "scatter"
    _problem, _kernels = ScatterProblem, SCATTER


def _joined(view: View, first: int, count: int) -> View:
    """With one axis in place of `count` of them."""
    if count == 1:
        return view
    before, run, after = view.axes[:first], view.axes[first:][:count], view.axes[first + count :]
    if any(axis.blocks for axis in run):
        raise Unimplemented(f"{view.argument} is blocked along one of the indices' {count} axes")
    try:
        desc = with_axes(view.desc, (*before, functools.reduce(merge, run, UNIT), *after))
    except LayoutError as error:
        raise Unimplemented(f"{view.argument} cannot be read as one list: {error}") from None
    return View.of(view.argument, desc, written=view.written)
