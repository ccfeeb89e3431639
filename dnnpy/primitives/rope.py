"""Rotary position embedding."""

from collections.abc import Mapping
from typing import Any

from .._codegen.view import View
from .._core.dtypes import DType
from .._core.errors import InvalidArguments
from .._core.extents import RUNTIME, Dims, as_integer
from .._core.memory_desc import MemoryDesc
from .._runtime.engine import Engine
from .._runtime.memory import Memory
from ..attrs.attr import Attr
from ..attrs.choices import as_flag
from ..gpu.generic.elementwise.rope import ROPE, RopeProblem
from .base import layouts
from .base.descriptor import Descriptor, Work
from .base.layouts import Views
from .base.side_views import Descs


class RopeDesc(Descriptor):
    """Turns pairs of columns of src by the angles of each token's position. dst may be src.

    `cos` and `sin` are [positions, pairs]; the columns from `2 * pairs` on are copied. Pair `i` is
    columns `i` and `i + pairs`, or with `interleaved`, `2i` and `2i + 1`. Tokens run along
    `token_axis`, and each call gives the `position` of the first. Or it gives each token's in
    `positions`: s32, and either [tokens] or of src's rank, with 1 for the axes that share them.
    """

    _kind = "rope"
    _prop_kind = "forward_inference"
    _in_place = ("src",)

    def __init__(
        self,
        engine: Engine,
        src: MemoryDesc,
        cos: MemoryDesc,
        sin: MemoryDesc,
        dst: MemoryDesc | None = None,
        attr: Attr | None = None,
        *,
        token_axis: int = -2,
        interleaved: bool = False,
        positions: MemoryDesc | None = None,
        impl: str | None = None,
    ) -> None:
        self._token_axis = as_integer("token_axis", token_axis)
        self._interleaved = as_flag("interleaved", interleaved)
        descs = {"src": src, "cos": cos, "sin": sin, "dst": layouts.output_like("src", src, dst)}
        if positions is not None:
            descs["positions"] = positions
        super().__init__(engine, descs, attr, impl, (self._token_axis, self._interleaved))

    def _views(self, descs: Descs) -> dict[str, View]:
        views = layouts.same_shape_views(descs, ["src"], "dst")
        dims = descs["src"].dims
        if layouts.checked_axis("token_axis", self._token_axis, dims) == len(dims) - 1:
            raise InvalidArguments(
                f"token_axis={self._token_axis} is the last axis of src {dims}, which is rotated"
            )
        views |= table_views(descs, "src")
        if "positions" in descs:
            views["positions"] = _positions_view(descs["positions"], dims, self._token_axis)
        else:
            views["position"] = layouts.index_view("position", dims)
        return layouts.with_side_views(self.attr, views, descs, ("src", "dst"))

    def _work(self, views: Views) -> Work:
        problem = RopeProblem(
            interleaved=self._interleaved,
            token_axis=self._token_axis % len(views["src"].extents),
            **layouts.problem_fields(self.attr, views),
        )
        return [(ROPE, problem)]

    def _check_call(self, args: Mapping[str, Any]) -> None:
        position = args.get("position")
        if position is None or isinstance(position, Memory):
            return
        tokens, rows = args["src"].desc.dims[self._token_axis], args["cos"].desc.dims[0]
        if not 0 <= position <= rows - tokens:
            raise InvalidArguments(
                f"position={position} with {tokens} tokens runs outside the tables: cos and sin "
                f"hold positions 0 to {rows - 1}"
            )

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        axis = self._token_axis % len(descs["src"].dims)
        settings = f"token_axis:{axis} interleaved:{int(self._interleaved)}"
        return settings, super()._problem_text(descs)[1]


def table_views(descs: Descs, rotated: str) -> dict[str, View]:
    """Of `cos` and `sin`, which must fit the last axis of `descs[rotated]`."""
    cos, sin, columns = descs["cos"].dims, descs["sin"].dims, descs[rotated].dims[-1]
    if len(cos) != 2 or cos != sin:
        raise InvalidArguments(f"cos has dims {cos} and sin {sin}: both must be (positions, pairs)")
    if RUNTIME not in (cos[1], columns) and 2 * cos[1] > columns:
        raise InvalidArguments(
            f"cos has dims {cos}: {cos[1]} pairs do not fit the {columns} columns of {rotated}. "
            "A table has one column for each pair"
        )
    return {name: View.of(name, layouts.laid_out_like(descs[name], ())) for name in ("cos", "sin")}


def _positions_view(desc: MemoryDesc, src: Dims, token_axis: int) -> View:
    full = (src[token_axis],) if len(desc.dims) == 1 else (*src[:-1], 1)
    fits = len(desc.dims) == len(full) and all(
        dim in (1, extent) or RUNTIME in (dim, extent)
        for dim, extent in zip(desc.dims, full, strict=True)
    )
    if desc.dtype != DType.s32 or not fits:
        raise InvalidArguments(
            f"positions is {desc}, but must be s32 with dims {(src[token_axis],)} or "
            f"{(*src[:-1], 1)}, in which an axis may have 1 instead"
        )
    return View.of("positions", layouts.laid_out_like(desc, ()), full)
