"""Gather and scatter: copies along one axis, to or from places that are read from the device."""

from typing import ClassVar

from .._codegen.view import View
from .._core.dtypes import DType
from .._core.errors import InvalidArguments, Unimplemented
from .._core.extents import RUNTIME, Dims, as_integer, format_dims
from .._core.frozen_map import FrozenMap
from .._core.memory_desc import MemoryDesc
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
        if len(indices.dims) != 1 or indices.dtype != DType.s32:
            raise InvalidArguments(f"indices is {indices}, but must be s32 and of rank 1")
        if src.dtype != dst.dtype:
            raise InvalidArguments(f"src is {src.dtype} and dst {dst.dtype}: they must be equal")
        if dst.dtype.bits == 4:
            raise Unimplemented(f"dst is {dst.dtype}, but a {self._kind} moves whole bytes")
        axis = layouts.checked_axis("axis", self._axis, src.dims)
        if len(src.dims) != len(dst.dims) or _without(src.dims, axis) != _without(dst.dims, axis):
            raise InvalidArguments(
                f"src has dims {src.dims} and dst {dst.dims}: only axis {axis} may differ"
            )
        walked = self._problem.walked
        counts = descs[walked].dims[axis], indices.dims[0]
        if RUNTIME not in counts and counts[0] != counts[1]:
            raise InvalidArguments(
                f"axis {axis} of {walked} has {counts[0]} entries, but indices has {counts[1]}"
            )
        return {
            name: View.of(name, layouts.laid_out_like(descs[name], ()), written=name == "dst")
            for name in ("src", "indices", "dst")
        }

    def _work(self, views: Views) -> Work:
        order = list(range(len(views["src"].extents)))
        is_last = order[self._axis] == order[-1]
        if not is_last:
            order.insert(-1, order.pop(self._axis))
        tensors = layouts.transposed({name: views[name] for name in ("src", "dst")}, order)
        problem = self._problem(views=FrozenMap({**views, **tensors}), axis=-1 if is_last else -2)
        return [(self._kernels, problem)]

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        dims = ":".join(format_dims(descs[name].dims) for name in ("src", "dst"))
        return f"axis:{self._axis % len(descs['src'].dims)}", dims


class GatherDesc(_IndexedDesc):
    """`dst[i] = src[indices[i]]` along `axis`. An index outside src, or below 0, gives zeros."""

    _kind = "gather"
    _problem, _kernels = GatherProblem, GATHER


class ScatterDesc(_IndexedDesc):
    """`dst[indices[i]] = src[i]` along `axis`; the rest of dst is kept.

    An index outside dst, or below 0, is skipped. Where indices repeat, each element gets any one of
    its values.
    """

    _kind = "scatter"
    _problem, _kernels = ScatterProblem, SCATTER


def _without(dims: Dims, axis: int) -> Dims:
    return dims[:axis] + dims[axis + 1 :]
