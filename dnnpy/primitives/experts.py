"""The routing round a grouped matmul: tokens go to their experts, and the results come back."""

from .._codegen.problem import MAX_INDEX
from .._codegen.view import View
from .._core.dtypes import DType
from .._core.errors import InvalidArguments, Unimplemented
from .._core.extents import RUNTIME, format_dims, product
from .._core.frozen_map import FrozenMap
from .._core.memory_desc import MemoryDesc, require_desc
from .._runtime.engine import Engine
from ..attrs.attr import Attr
from ..attrs.choices import as_flag
from ..gpu.generic.experts.routing import COMBINE, SORT, CombineProblem, SortProblem
from .base import layouts
from .base.descriptor import Descriptor, Work
from .base.layouts import Views
from .base.side_views import Descs, dst_mode


class SortByExpertDesc(Descriptor):
    """Copies each token's row once for each expert that it chose, in the order of the experts.

    src is [T, H], `indices` s32 [T, k] and dst [T * k, H]. It also writes `offsets`, s32 [experts],
    as a grouped matmul takes them, and `positions`, s32 [T, k]: the row of dst for each choice.
    An index that names no expert gets no row, and the position -1.
    """

    _kind = "sort_by_expert"
    _prop_kind = "forward_inference"

    def __init__(
        self,
        engine: Engine,
        src: MemoryDesc,
        indices: MemoryDesc,
        dst: MemoryDesc,
        offsets: MemoryDesc,
        *,
        impl: str | None = None,
    ) -> None:
        positions = MemoryDesc(require_desc("indices", indices).dims, DType.s32)
        descs = {"src": src, "indices": indices, "dst": dst, "offsets": offsets}
        super().__init__(engine, descs | {"positions": positions}, None, impl)

    def _views(self, descs: Descs) -> dict[str, View]:
        src, indices, dst, offsets = (descs[name] for name in ("src", "indices", "dst", "offsets"))
        _check_tensors(descs, ("src", "indices", "dst"), ("indices", "offsets"))
        if len(offsets.dims) != 1 or offsets.dims[0] < 1:
            raise InvalidArguments(
                f"offsets has dims {offsets.dims}, but needs one for each expert"
            )
        _check_same("the tokens", descs, 0, "src", "indices", "positions")
        _check_same("the choices", descs, 1, "indices", "positions")
        expected = MemoryDesc((product(indices.dims), src.dims[1]), src.dtype)
        if (dst.dims, dst.dtype) != (expected.dims, expected.dtype):
            raise InvalidArguments(f"dst is {dst}, but must be {src.dtype} {expected.dims}")
        if dst.dtype.bits == 4 or dst.dims[0] > MAX_INDEX:
            raise Unimplemented(f"dst is {dst}, but the sort takes whole bytes and s32 positions")
        return _plain_views(self._given, descs, ("dst", "offsets", "positions"))

    def _work(self, views: Views) -> Work:
        return [(SORT, SortProblem(views=FrozenMap(views)))]

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        return "", ":".join(format_dims(descs[name].dims) for name in ("src", "indices", "offsets"))


class CombineExpertsDesc(Descriptor):
    """`dst[t] = sum over j of weights[t, j] * src[positions[t, j]]`, and then `attr`'s post-ops.

    src is [rows, H], `positions` s32 [T, k], `weights` [T, k] and dst [T, H]. A position outside
    src adds nothing. With `softmax`, the weights are logits, and each token's go through one first.
    """

    _kind = "combine_experts"
    _prop_kind = "forward_inference"

    def __init__(
        self,
        engine: Engine,
        src: MemoryDesc,
        positions: MemoryDesc,
        weights: MemoryDesc,
        dst: MemoryDesc,
        attr: Attr | None = None,
        *,
        softmax: bool = False,
        impl: str | None = None,
    ) -> None:
        self._softmax = as_flag("softmax", softmax)
        descs = {"src": src, "positions": positions, "weights": weights, "dst": dst}
        super().__init__(engine, descs, attr, impl, self._softmax)

    def _views(self, descs: Descs) -> dict[str, View]:
        _check_tensors(descs, tuple(self._given), ("positions",))
        _check_same("the tokens", descs, 0, "positions", "weights", "dst")
        _check_same("the choices", descs, 1, "positions", "weights")
        _check_same("the columns", descs, 1, "src", "dst")
        views = _plain_views(self._given, descs, ("dst",))
        return layouts.with_side_views(self.attr, views, descs, ("dst",))

    def _work(self, views: Views) -> Work:
        problem = CombineProblem(
            views=FrozenMap(views),
            post_ops=self.attr.post_ops,
            dst_mode=dst_mode(self.attr),
            softmax=self._softmax,
        )
        return [(COMBINE, problem)]

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        dims = ":".join(format_dims(descs[name].dims) for name in ("src", "positions"))
        return "softmax" * self._softmax, dims


def _check_tensors(descs: Descs, matrices: tuple[str, ...], integers: tuple[str, ...]) -> None:
    for name in matrices:
        if len(descs[name].dims) != 2:
            raise InvalidArguments(f"{name} has dims {descs[name].dims}, but needs two axes")
    for name in integers:
        if descs[name].dtype != DType.s32:
            raise InvalidArguments(f"{name} is {descs[name].dtype}, but must be s32")


def _check_same(what: str, descs: Descs, axis: int, *names: str) -> None:
    if len({descs[name].dims[axis] for name in names} - {RUNTIME}) > 1:
        shapes = ", ".join(f"{name} {descs[name].dims}" for name in names)
        raise InvalidArguments(f"{shapes}: {what}, along axis {axis}, must be equally many")


def _plain_views(given: Descs, descs: Descs, outputs: tuple[str, ...]) -> dict[str, View]:
    return {
        name: View.of(name, layouts.laid_out_like(descs[name], ()), written=name in outputs)
        for name in given
    }
