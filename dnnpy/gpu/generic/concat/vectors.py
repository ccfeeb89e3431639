"""Concat by aligned vectors, for GPUs."""

from collections.abc import Iterator, Sequence

from ...._codegen.concat_lines import (
    Layout,
    Lines,
    Slice,
    declare_items,
    feature_lines,
    line_sources,
    merged_lines,
    padded_end,
)
from ...._codegen.concat_problem import ConcatProblem
from ...._codegen.concat_sources import ConcatProgram
from ...._codegen.kernel import Kernel, Launch, require
from ...._codegen.view import View
from ...._core.device_facts import DeviceFacts
from ...._core.extents import ceil_div, round_up
from ...._core.memory_desc import VECTOR_BITS, layout_of

_WORD_BITS = 32
_GROUP = 256
_BAND = 8
"""The rows that neighbouring work-items take where dst and a source are cut into unlike blocks."""


class ConcatLines(Kernel[ConcatProblem]):
    """Plain and channels-last layouts along any axis, and blocked ones between whole blocks."""

    name = "generic:concat:lines"
    lines = staticmethod(merged_lines)

    def check(self, problem: ConcatProblem, facts: DeviceFacts) -> None:
        lines = self.lines(problem)
        for run in lines.runs:
            self._width(problem, lines, run)

    def drawback(self, problem: ConcatProblem, facts: DeviceFacts) -> str | None:
        if facts.kind == "cpu":
            return "a CPU needs no alignment, and longer loops"
        if layout_of(problem.dst.desc).is_padded and not self.writes_padding:
            return "dst's padding takes another launch"
        return None

    def launches(self, problem: ConcatProblem, facts: DeviceFacts) -> list[Launch]:
        lines = self.lines(problem)
        return [launch for run in lines.runs for launch in self._run(problem, facts, lines, run)]

    def _width(self, problem: ConcatProblem, lines: Lines, run: Sequence[Slice]) -> int:
        src, dst = problem.views[run[0].name].dtype, problem.dst.dtype
        width = VECTOR_BITS // max(src.bits, dst.bits)
        # Only here does a vector of dst take from two blocks of a source.
        if self.writes_padding and run[0].layout.block:
            while width > 1 and not all(
                _is_aligned(problem.views[part.name], part.layout, width) for part in run
            ):
                width //= 2
        require(
            width * min(src.bits, dst.bits) >= _WORD_BITS,
            f"{run[0].name} ({src} to {dst}) allows only aligned vectors of {width}",
        )
        return width

    def _run(
        self, problem: ConcatProblem, facts: DeviceFacts, lines: Lines, run: Sequence[Slice]
    ) -> Iterator[Launch]:
        width = self._width(problem, lines, run)
        dst_aligned = _is_aligned(problem.dst, lines.dst, width)
        is_whole = dst_aligned and all(_is_whole(problem, lines, part, width) for part in run)
        band = 1 if run[0].layout.block == lines.dst.block else min(_BAND, lines.rows[0])
        group = min(_GROUP, facts.max_work_group)
        for source in line_sources(problem, facts, lines, run):
            source.define(
                WIDTH=width,
                DST_ALIGNED=dst_aligned,
                WHOLE_VECTORS=is_whole,
                src_access=_words(width * problem.views[run[0].name].dtype.bits),
                dst_access=_words(width * problem.dst.dtype.bits),
            )
            columns = _columns(source, lines, width, dst_aligned)
            items = declare_items(source, lines, columns, band=band)
            yield source.fixed_launch("gpu/generic/concat/vectors.cl", items, group)


class ConcatFeatures(ConcatLines):
    """Blocked and channels-last layouts along their features, wherever a source starts."""

    name = "generic:concat:features"
    writes_padding = True
    lines = staticmethod(feature_lines)


def _is_aligned(view: View, layout: Layout, width: int) -> bool:
    return view.aligned and all(step % width == 0 for step in (layout.block, *layout.strides))


def _is_whole(problem: ConcatProblem, lines: Lines, part: Slice, width: int) -> bool:
    view = problem.views[part.name]
    axis = view.axes[problem.axis]
    ends_in_padding = (
        part.end == lines.length < lines.padded_length
        and lines.padded_length % width == axis.padded % width == 0
    )
    return (
        _is_aligned(view, part.layout, width)
        and part.start % width == 0
        and (ends_in_padding or part.end % width == 0)
        and (part.end < lines.length or lines.padded_length % width == 0)
    )


def _columns(source: ConcatProgram, lines: Lines, width: int, dst_aligned: bool) -> int:
    """The most vectors that one segment of dst can touch."""
    start, end = (
        (0, lines.dst.block) if lines.dst.block else (source.start, padded_end(source, lines))
    )
    if dst_aligned:
        return round_up(end, width) // width - start // width
    return ceil_div(end - start + width - 1, width)


def _words(bits: int) -> str:
    return "uint" if bits == _WORD_BITS else f"uint{bits // _WORD_BITS}"
