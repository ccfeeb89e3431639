"""Concat: sources joined along one axis."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence

from ..._codegen.concat_problem import ConcatProblem
from ..._codegen.view import View
from ..._core.errors import InvalidArguments, Unimplemented
from ..._core.extents import RUNTIME, Dims, as_integer, as_integers, format_dims
from ..._core.frozen_map import FrozenMap
from ..._core.memory_desc import MemoryDesc, layout_of
from ..._runtime.engine import Engine
from ...attrs.attr import Attr
from ...attrs.post_ops import Eltwise
from ..base.descriptor import Descriptor, Work
from ..base.side_views import Descs, side_views
from .kernels import CONCAT

MAX_SOURCES = 16384


class ConcatDesc(Descriptor):
    """`dst = post_ops(concatenate([scale_i * src_i], axis))`, over any types and layouts.

    Execution takes `src_0`, `src_1`... and `dst`. The sources in `in_place` are no arguments:
    their producers write into `src_views`, and the concat leaves that part of dst alone.
    """

    _kind = "concat"

    def __init__(
        self,
        engine: Engine,
        srcs: Sequence[MemoryDesc],
        axis: int,
        dst: MemoryDesc | None = None,
        attr: Attr | None = None,
        *,
        in_place: Iterable[int] = (),
        impl: str | None = None,
    ) -> None:
        if not isinstance(srcs, Sequence) or not srcs:
            raise InvalidArguments(f"srcs={srcs!r} must be a list of at least one MemoryDesc")
        if len(srcs) > MAX_SOURCES:
            raise InvalidArguments(f"srcs has {len(srcs)} entries; the limit is {MAX_SOURCES}")
        self._srcs = tuple(srcs)
        self._axis = as_integer("axis", axis)
        self._skipped = frozenset(as_integers("in_place", in_place))
        self._infers_dst = dst is None
        descs = {f"src_{index}": src for index, src in enumerate(srcs)}
        descs["dst"] = MemoryDesc((), "f32", "any") if dst is None else dst
        settings = (self._axis, tuple(sorted(self._skipped)), self._infers_dst)
        super().__init__(engine, descs, attr, impl, settings)

    @property
    def srcs(self) -> tuple[MemoryDesc, ...]:
        return self._srcs

    @property
    def axis(self) -> int:
        """The concat axis, counted from the first."""
        return self._axis % len(self._srcs[0].dims)

    @property
    def in_place(self) -> Dims:
        return tuple(sorted(self._skipped))

    @functools.cached_property
    def src_views(self) -> tuple[MemoryDesc | None, ...]:
        """For each source, the part of dst that its producer could write: see `Memory.view`.

        It is None where the part cuts through a block, or the concat changes the values.
        """
        views: list[MemoryDesc | None] = [None] * len(self._srcs)
        for index in range(len(views)):
            with contextlib.suppress(Unimplemented):
                views[index] = self._src_view(index, self.args["dst"])
        return tuple(views)

    @functools.cached_property
    def _given_starts(self) -> Dims:
        return self._starts(self._srcs)

    def _starts(self, srcs: Sequence[MemoryDesc]) -> Dims:
        """Where each source begins along the axis, and then dst's extent."""
        extents = (src.dims[self.axis] for src in srcs)
        return (
            0,
            *itertools.accumulate(extents, lambda *two: RUNTIME if RUNTIME in two else sum(two)),
        )

    def _views(self, descs: Descs) -> dict[str, View]:
        srcs = self._sources(descs)
        self._check_sources(srcs)
        _check_attr(self.attr, len(srcs))
        dst = self._resolved_dst(descs["dst"], srcs)
        for index in self.in_place:
            if not 0 <= index < len(self._srcs):
                raise InvalidArguments(
                    f"in_place={self.in_place} must name sources from 0 to {len(self._srcs) - 1}"
                )
            try:
                self._src_view(index, dst)
            except Unimplemented as reason:
                raise InvalidArguments(
                    f"in_place={self.in_place}: src_{index} has no view of dst, because {reason}"
                ) from None
        views = {
            f"src_{index}": View.of(f"src_{index}", src)
            for index, src in enumerate(srcs)
            if index not in self._skipped
        }
        views["dst"] = View.of("dst", dst, written=True)
        return views | side_views(self.attr, views, {}, self.attr.scales)

    def _work(self, views: Mapping[str, View]) -> Work:
        srcs = self._sources({name: view.desc for name, view in views.items()})
        starts = {
            f"src_{index}": start
            for index, start in enumerate(self._starts(srcs)[:-1])
            if self._srcs[index].dims[self.axis] and index not in self._skipped
        }
        used = {n: v for n, v in views.items() if n.removesuffix("_scales") in starts or n == "dst"}
        problem = ConcatProblem(
            views=FrozenMap(used),
            post_ops=self.attr.post_ops,
            axis=self.axis,
            starts=FrozenMap(starts),
        )
        return [(CONCAT, problem)]

    def _info(self, impl: str, actual: Descs | None = None) -> str:
        return super()._info(impl, {**self._given, **(actual or self.args)})

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        return f"axis:{self.axis}", ":".join(format_dims(s.dims) for s in self._sources(descs))

    def _sources(self, descs: Descs) -> list[MemoryDesc]:
        return [descs.get(f"src_{index}", src) for index, src in enumerate(self._srcs)]

    def _check_sources(self, srcs: Sequence[MemoryDesc]) -> None:
        first = srcs[0].dims
        if not -len(first) <= self._axis < len(first):
            raise InvalidArguments(f"axis={self._axis} is not an axis of src_0, of dims {first}")
        shared = self._with_extent(first, 0)
        for index, src in enumerate(srcs):
            if src.is_any:
                raise InvalidArguments(f"src_{index} is {src}: a source needs a layout")
            if len(src.dims) != len(first) or self._with_extent(src.dims, 0) != shared:
                raise InvalidArguments(
                    f"src_{index} has dims {src.dims} and src_0 {first}: they may differ only "
                    f"along axis {self.axis}"
                )

    def _resolved_dst(self, dst: MemoryDesc, srcs: Sequence[MemoryDesc]) -> MemoryDesc:
        dims = self._with_extent(srcs[0].dims, self._starts(srcs)[-1])
        if self._infers_dst and dst.is_any:
            filled = [src for src in self._srcs if src.dims[self.axis]] or self._srcs[:1]
            dtypes = sorted({src.dtype for src in filled})
            if len(dtypes) > 1:
                raise InvalidArguments(
                    f"dst=None takes the sources' type, but they are {', '.join(dtypes)}: give dst"
                )
            dst = MemoryDesc(dims, dtypes[0], "any")
        if dst.dims != dims:
            raise InvalidArguments(
                f"dst is {dst}, but needs the dims {dims} that the sources make along axis "
                f"{self.axis}"
            )
        return self._default_layout(dst) if dst.is_any else dst

    def _default_layout(self, dst: MemoryDesc) -> MemoryDesc:
        """As in oneDNN: a blocked source's if that leaves each block whole, else a plain one's."""
        if blocked := next((src for src in self._srcs if layout_of(src).is_blocked), None):
            candidate = MemoryDesc(dst.dims, dst.dtype, blocked.tag)
            with contextlib.suppress(Unimplemented):
                for index, src in enumerate(self._srcs):
                    if src.dims[self.axis]:
                        self._slice(index, candidate)
                return candidate
        plain = (
            src.tag
            for src in self._srcs
            if not layout_of(src).is_blocked and 0 not in src.dims and src.dims[self.axis] != 1
        )
        return MemoryDesc(dst.dims, dst.dtype, next(plain, None))

    def _src_view(self, index: int, dst: MemoryDesc) -> MemoryDesc:
        dtype = self._srcs[index].dtype
        if self.attr.post_ops:
            raise Unimplemented("the concat has post-ops")
        if f"src_{index}" in self.attr.scales:
            raise Unimplemented("it has a scale")
        if dtype != dst.dtype:
            raise Unimplemented(f"it is {dtype} and dst {dst.dtype}")
        return self._slice(index, dst)

    def _slice(self, index: int, dst: MemoryDesc) -> MemoryDesc:
        if layout_of(dst).is_runtime:
            raise Unimplemented("dst has RUNTIME values")
        offsets = self._with_extent((0,) * len(dst.dims), self._given_starts[index])
        return dst.submemory(self._srcs[index].dims, offsets)

    def _with_extent(self, dims: Dims, extent: int) -> Dims:
        return (*dims[: self.axis], extent, *dims[self.axis + 1 :])


def _check_attr(attr: Attr, source_count: int) -> None:
    sources = {f"src_{index}" for index in range(source_count)}
    for name, quant in attr.scales.items():
        if name not in sources:
            raise InvalidArguments(
                f"scales[{name!r}]: this concat takes scales for src_0 to src_{source_count - 1}"
            )
        if quant.mask:
            raise InvalidArguments(
                f"scales[{name!r}] has mask={quant.mask}: a concat takes one scale for each source"
            )
    for index, post_op in enumerate(attr.post_ops):
        if not isinstance(post_op, Eltwise):
            raise InvalidArguments(f"post_ops[{index}]={post_op}: a concat takes only Eltwise")
    for field in ("zero_points", "precomputed_reductions", "dropout", "rounding"):
        if value := getattr(attr, field):
            raise InvalidArguments(f"{field}={value}: a concat takes only scales and post-ops")
