"""Describes a concat as rows of one line, along which dst and the sources are all contiguous.

    offset = sum of (row index x row stride) + position / block * block stride + position % block

The sources follow each other along the line. It is either whole, or cut into blocks.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from .._core.axes import Axis
from .._core.device_facts import DeviceFacts
from .._core.extents import Dims, ceil_div
from .._core.memory_desc import layout_of
from .._core.tags import Block, block_size
from .concat_problem import ConcatProblem
from .concat_sources import ConcatProgram, SourceRange, concat_programs, conversion_of, unravel
from .kernel import require

MAX_PROGRAMS = 8
"""Beyond this many for one concat, compiling costs more than the reference kernel loses."""


class Layout(NamedTuple):
    row_strides: Dims
    block: int = 0
    """0 for a whole line."""
    block_stride: int = 0

    @property
    def strides(self) -> Dims:
        return (*self.row_strides, self.block_stride)


class Slice(NamedTuple):
    name: str
    start: int
    end: int
    layout: Layout


@attrs.frozen
class Lines:
    rows: Dims
    """The sizes of the row indices, innermost in dst first. There is at least one."""
    dst: Layout
    runs: Sequence[Sequence[Slice]]
    """The sources, grouped into neighbours that can share a program."""
    length: int
    padded_length: int
    """The kernel writes zeros from `length` up to here."""

    @property
    def slices(self) -> Iterator[Slice]:
        return itertools.chain.from_iterable(self.runs)


class _Digit(NamedTuple):
    size: int
    strides: Dims
    """In dst, and then in each source."""


@functools.lru_cache(maxsize=16)
def merged_lines(problem: ConcatProblem) -> Lines:
    """The line is the concat axis with all that lies inside it. Padding is copied like data."""
    along, digits = _split(problem)
    _whole_digits(along[0], "dst")
    blocks = along[0].blocks
    step = block_size(blocks)
    for name, axis in zip(problem.starts, along[1:], strict=True):
        require(
            [b.size for b in axis.blocks] == [b.size for b in blocks],
            f"{name} and dst have different blocks along axis {problem.axis}",
        )
        _whole_digits(axis, name)
        start, end = problem.starts[name], problem.starts[name] + axis.extent
        require(
            start % step == 0 and (end % step == 0 or end == along[0].extent),
            f"{name} fills {start} to {end}, which cuts through a block of {step}",
        )
    digits += _zipped([axis.blocks for axis in along])
    digits = _merged(digits)
    unit = digits.pop(0).size if digits and set(digits[0].strides) == {1} else 1
    is_whole = all(axis.padded == step or axis.stride == unit for axis in along)
    require(is_whole or unit > 1, "no axis is contiguous in dst and in every source")
    cuts = [(0, 0) if is_whole else (unit, axis.stride) for axis in along]
    ranges = [
        (start // step * unit, (start + axis.padded) // step * unit)
        for start, axis in zip(problem.starts.values(), along[1:], strict=True)
    ]
    length = along[0].padded // step * unit
    return _lines(problem, digits, cuts, ranges, length, length)


@functools.lru_cache(maxsize=16)
def feature_lines(problem: ConcatProblem) -> Lines:
    """The line is the concat axis alone, innermost in every tensor, in blocks of any sizes."""
    along, digits = _split(problem)
    for index, axis in enumerate(problem.dst.axes):
        require(index == problem.axis or axis.padded == axis.extent, f"dst pads axis {index}")
    cuts = []
    for name, axis in zip(("dst", *problem.starts), along, strict=True):
        require(
            len(axis.blocks) <= 1 and (not axis.digits or axis.digits[-1].stride == 1),
            f"axis {problem.axis} of {name} is not innermost, whole or in single blocks",
        )
        cuts.append((axis.blocks[0].size, axis.stride) if axis.blocks else (0, 0))
    ranges = [(start, start + problem.extent(name)) for name, start in problem.starts.items()]
    return _lines(problem, _merged(digits), cuts, ranges, along[0].extent, along[0].padded)


def line_sources(
    problem: ConcatProblem, facts: DeviceFacts, lines: Lines, run: Sequence[Slice]
) -> Iterator[ConcatProgram]:
    """One source for each launch that `run` takes, with what _codegen/include/lines.h needs."""
    ranges = []
    for name, start, end, layout in run:
        fields = {f"stride{digit}": stride for digit, stride in enumerate(layout.row_strides)}
        fields.update(
            block_stride=layout.block_stride, span=layout_of(problem.views[name].desc).span
        )
        ranges.append(SourceRange(name, start, end, fields))
    for source in concat_programs(problem, facts, ranges):
        source.define(
            DST_BLOCK=lines.dst.block,
            DST_BLOCK_STRIDE=f"(offset_t){source.size('block_stride', lines.dst.block_stride)}",
            SRC_BLOCK=run[0].layout.block,
        )
        source.launch_value("PADDED_END", padded_end(source, lines))
        yield source


def padded_end(source: ConcatProgram, lines: Lines) -> int:
    return lines.padded_length if source.end == lines.length else source.end


def declare_items(
    source: ConcatProgram, lines: Lines, columns: int, *, tile_rows: int = 1, band: int = 1
) -> int:
    """Numbers the launch's work in dst's memory order, and returns how many items there are.

    An item is a `column` of a `segment` (a block of dst, or the whole line) in `tile_rows` rows.
    With a `band`, the order moves along the line after that many rows, so that neighbouring items
    are close both in a blocked tensor and in a whole one. The last band may reach past the rows.
    """

    def size(field: str, value: int) -> str:
        return f"(offset_t){source.size(field, value)}"

    dst = lines.dst
    segments = 1
    if dst.block:
        segments = ceil_div(padded_end(source, lines), dst.block) - source.start // dst.block
    bands = ceil_div(lines.rows[0], tile_rows * band)
    items = columns * segments * bands * band * math.prod(lines.rows[1:])
    for name, value in (("COLUMNS", columns), ("SEGMENTS", segments), ("ITEMS", items)):
        source.launch_value(name, value)

    inner: list[tuple[str, int | str]] = [("column", "COLUMNS")]
    inner.insert(bool(dst.block), ("in_band", band))
    outer: list[tuple[str, int | str]] = [("band", size("bands", bands))]
    outer += ((f"row{i}", size(f"rows{i}", count)) for i, count in enumerate(lines.rows[1:], 1))
    inside_blocks = sum(stride < dst.block_stride for stride in dst.row_strides)
    outer.insert(inside_blocks if band == 1 else 0, ("segment", "SEGMENTS"))
    source.code(
        f"#define DECLARE_INDICES(item) {unravel('item', dict(inner + outer))} "
        f"const offset_t row0 = (band * {band} + in_band) * TILE_ROWS;"
    )

    strides = [size(f"row_stride{digit}", stride) for digit, stride in enumerate(dst.row_strides)]
    dst_row = (f"row{digit} * {stride}" for digit, stride in enumerate(strides))
    src_row = (f"row{digit} * source.stride{digit}" for digit in range(len(lines.rows)))
    source.define(
        TILE_ROWS=size("tile_rows", tile_rows),
        ROWS_LEFT=f"({size('rows0', lines.rows[0])} - row0)",
        DST_ROW=f"({' + '.join(dst_row)})",
        SRC_ROW=f"({' + '.join(src_row)})",
        DST_ROW_STEP=f"({strides[0]})",
        SRC_ROW_STEP="source.stride0",
    )
    return items


def _split(problem: ConcatProblem) -> tuple[list[Axis], list[_Digit]]:
    """The concat axis of dst and of each source, and the digits of all other axes."""
    require(problem.starts, "no source is left to copy")
    names = ("dst", *problem.starts)
    for name in names:
        dtype = problem.views[name].dtype
        require(dtype.bits >= 8, f"{name} is {dtype}, whose elements share bytes")
    digits = []
    for index in range(len(problem.dst.extents)):
        if index != problem.axis:
            each = [_whole_digits(problem.views[name].axes[index], name) for name in names]
            sizes = {tuple(digit.size for digit in own) for own in each}
            require(len(sizes) == 1, f"the tensors have different blocks along axis {index}")
            digits += _zipped(each)
    return [problem.views[name].axes[problem.axis] for name in names], digits


def _whole_digits(axis: Axis, name: str) -> Sequence[Block]:
    require(axis.padded % block_size(axis.blocks) == 0, f"{name} ends inside a block")
    return axis.digits


def _zipped(each: Sequence[Sequence[Block]]) -> list[_Digit]:
    return [_Digit(d[0].size, tuple(b.stride for b in d)) for d in zip(*each, strict=True)]


def _merged(digits: Sequence[_Digit]) -> list[_Digit]:
    """Innermost in dst first, with neighbours joined where they are consecutive in all tensors."""
    merged: list[_Digit] = []
    for digit in sorted(digits, key=lambda digit: digit.strides[0]):
        if merged and digit.strides == tuple(s * merged[-1].size for s in merged[-1].strides):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * digit.size)
        else:
            merged.append(digit)
    return merged


def _lines(
    problem: ConcatProblem,
    digits: Sequence[_Digit],
    cuts: Sequence[tuple[int, int]],
    ranges: Sequence[tuple[int, int]],
    length: int,
    padded_length: int,
) -> Lines:
    digits = digits or [_Digit(1, (0,) * len(cuts))]
    row_strides = zip(*(digit.strides for digit in digits), strict=True)
    dst, *layouts = (Layout(own, *cut) for own, cut in zip(row_strides, cuts, strict=True))
    runs: list[list[Slice]] = []
    previous = None
    for name, (start, end), layout in zip(problem.starts, ranges, layouts, strict=True):
        kind = (conversion_of(problem, name), layout.block)
        if previous != (kind, start):
            runs.append([])
        runs[-1].append(Slice(name, start, end, layout))
        previous = (kind, end)
    last = runs[-1][-1]
    if last.end < length < padded_length:  # The last source is in place: only zeros follow it.
        runs.append([last._replace(start=length, end=length)])
    require(
        len(runs) <= MAX_PROGRAMS,
        f"the sources form {len(runs)} runs of one type and block; the limit is {MAX_PROGRAMS}",
    )
    return Lines(tuple(digit.size for digit in digits), dst, runs, length, padded_length)
