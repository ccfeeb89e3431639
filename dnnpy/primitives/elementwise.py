"""Binary and eltwise: each element of the output depends on one element of each source."""

from .._codegen.view import View
from .._core.errors import InvalidArguments
from .._core.extents import RUNTIME, Dims, format_dims
from .._core.memory_desc import MemoryDesc, layout_of
from .._runtime.engine import Engine
from ..attrs.attr import Attr
from ..attrs.choices import one_of
from ..attrs.post_ops import BINARY_ALGS, DST_TWIN, Eltwise
from ..gpu.generic.elementwise.elementwise import (
    BINARY,
    ELTWISE,
    BinaryProblem,
    EltwiseBackwardProblem,
    EltwiseProblem,
)
from .base import layouts
from .base.descriptor import Descriptor, Work
from .base.layouts import Views
from .base.side_views import Descs, broadcast_view


class _ElementwiseDesc(Descriptor):
    def _ordered(self, views: Views) -> Views:
        """A RUNTIME problem keeps its axes, so that every call has the same ones."""
        given = (*self._given.values(), *(getattr(op, "desc", None) for op in self.attr.post_ops))
        is_runtime = any(desc and layout_of(desc).is_runtime for desc in given)
        if is_runtime or layouts.depends_on_axis_order(self.attr):
            return views
        return layouts.in_memory_order(views)


class BinaryDesc(_ElementwiseDesc):
    """`dst = src_0 alg src_1`; for "select", `src_0` where `cond` is not 0 and else `src_1`.

    The tensors have one rank, and any source may broadcast. dst may be a source, in place.
    """

    _kind = "binary"
    _in_place = ("src_0", "src_1", "cond")

    def __init__(
        self,
        engine: Engine,
        alg: str,
        src_0: MemoryDesc,
        src_1: MemoryDesc,
        dst: MemoryDesc,
        attr: Attr | None = None,
        *,
        cond: MemoryDesc | None = None,
        impl: str | None = None,
    ) -> None:
        self._alg = one_of("alg", alg, (*BINARY_ALGS, "select"), "binary_")
        if (self._alg == "select") != (cond is not None):
            raise InvalidArguments(
                f"alg={alg!r} with cond={cond}: 'select' needs a cond, and no other alg takes one"
            )
        sources = {"src_0": src_0, "src_1": src_1} | ({} if cond is None else {"cond": cond})
        self._sources = tuple(sources)
        super().__init__(engine, {**sources, "dst": dst}, attr, impl, self._alg)

    def _views(self, descs: Descs) -> dict[str, View]:
        sources = {name: descs[name] for name in self._sources}
        dst = layouts.laid_out_like(descs["dst"], sources.values())
        views = {
            name: broadcast_view(name, layouts.laid_out_like(desc, [dst]), dst.dims)
            for name, desc in sources.items()
        }
        _check_broadcast_result([desc.dims for desc in sources.values()], dst.dims)
        views["dst"] = View.of("dst", dst, written=True)
        return layouts.with_side_views(self.attr, views, descs, ("src_0", "src_1", "dst"))

    def _work(self, views: Views) -> Work:
        fields = layouts.problem_fields(self.attr, self._ordered(views))
        return [(BINARY, BinaryProblem(alg=self._alg, **fields))]

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        dims = ":".join(format_dims(descs[name].dims) for name in ("src_0", "src_1"))
        return f"alg:binary_{self._alg}", dims


class _FunctionDesc(_ElementwiseDesc):
    _kind = "eltwise"
    _function: Eltwise

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        function = self._function
        settings = f"alg:eltwise_{function.alg} alpha:{function.alpha:g} beta:{function.beta:g}"
        return settings, super()._problem_text(descs)[1]


class EltwiseDesc(_FunctionDesc):
    """`dst = alg(src)`, for each algorithm of `post_ops.Eltwise`. dst may be src, in place."""

    _prop_kind = "forward_training"
    _in_place = ("src",)

    def __init__(
        self,
        engine: Engine,
        alg: str,
        src: MemoryDesc,
        dst: MemoryDesc | None = None,
        alpha: float = 0.0,
        beta: float = 0.0,
        attr: Attr | None = None,
        *,
        impl: str | None = None,
    ) -> None:
        self._function = Eltwise(alg, alpha, beta)
        descs = {"src": src, "dst": layouts.output_like("src", src, dst)}
        super().__init__(engine, descs, attr, impl, self._function)

    def _views(self, descs: Descs) -> dict[str, View]:
        views = layouts.same_shape_views(descs, ["src"], "dst")
        return layouts.with_side_views(self.attr, views, descs, ("src", "dst"))

    def _work(self, views: Views) -> Work:
        fields = layouts.problem_fields(self.attr, self._ordered(views))
        return [(ELTWISE, EltwiseProblem(function=self._function, **fields))]


class EltwiseBackwardDesc(_FunctionDesc):
    """`diff_src = diff_dst * alg'(src)`. diff_src may be either input, in place.

    `data` is the argument `src`, or for a `_use_dst_for_bwd` twin the forward result, `dst`.
    """

    _prop_kind = "backward_data"
    _in_place = ("src", "dst", "diff_dst")

    def __init__(
        self,
        engine: Engine,
        alg: str,
        data: MemoryDesc,
        diff_dst: MemoryDesc,
        diff_src: MemoryDesc | None = None,
        alpha: float = 0.0,
        beta: float = 0.0,
        attr: Attr | None = None,
        *,
        impl: str | None = None,
    ) -> None:
        self._function = Eltwise(alg, alpha, beta)
        if self._function.alg == "round":
            raise InvalidArguments(f"alg={alg!r} has no derivative")
        self._data = "dst" if self._function.alg.endswith(DST_TWIN) else "src"
        diff_src = layouts.output_like("diff_dst", diff_dst, diff_src)
        descs = {self._data: data, "diff_dst": diff_dst, "diff_src": diff_src}
        super().__init__(engine, descs, attr, impl, self._function)

    def _views(self, descs: Descs) -> dict[str, View]:
        views = layouts.same_shape_views(descs, [self._data, "diff_dst"], "diff_src")
        return layouts.with_side_views(self.attr, views, descs, (), "diff_src")

    def _work(self, views: Views) -> Work:
        roles = {self._data: "src", "diff_src": "dst"}
        views = {roles.get(name, name): view for name, view in views.items()}
        fields = layouts.problem_fields(self.attr, self._ordered(views))
        return [(ELTWISE, EltwiseBackwardProblem(function=self._function, **fields))]


def _check_broadcast_result(sources: list[Dims], dst: Dims) -> None:
    for axis, extent in enumerate(dst):
        if extent not in (1, RUNTIME) and all(dims[axis] == 1 for dims in sources):
            raise InvalidArguments(
                f"dst has dims {dst}, but axis {axis} is 1 in every source: it must be 1 too"
            )
