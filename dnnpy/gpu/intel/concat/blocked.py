"""Concat along the features of nChw16c and nChw32c, by sub-group block reads and writes."""

from collections.abc import Sequence

from ...._codegen.concat_lines import Lines, Slice, declare_items, feature_lines, line_sources
from ...._codegen.concat_problem import ConcatProblem
from ...._codegen.kernel import Kernel, Launch, require
from ...._core.device_facts import DeviceFacts
from ...._core.memory_desc import VECTOR_BITS
from ..subgroups import LANES, require_subgroups

_BLOCKS = (16, 32)
_WORDS = {8: "uchar", 16: "ushort", 32: "uint"}
_ELEMENTS_PER_LANE = {32: (4, 2), 16: (8, 4), 8: (8, 8)}
"""By the bits of the wider type: with aligned sources, and with misaligned ones, read twice."""
_SUBGROUPS = 8


class ConcatBlocked(Kernel[ConcatProblem]):
    name = "intel:concat:blocked"
    writes_padding = True

    def check(self, problem: ConcatProblem, facts: DeviceFacts) -> None:
        require_subgroups(facts)
        lines = feature_lines(problem)
        block = lines.dst.block
        require(block in _BLOCKS, f"dst's features are in blocks of {block or 1}, not 16 or 32")
        for name, layout in (("dst", lines.dst), *((s.name, s.layout) for s in lines.slices)):
            view = problem.views[name]
            require(view.dtype.bits in _WORDS, f"{name} is {view.dtype}, wider than 32 bits")
            require(layout.block == block, f"{name} is not in dst's blocks of {block}")
            require(view.axes[problem.axis].padded % block == 0, f"{name} ends inside a block")
            require(
                view.aligned
                and all(s * view.dtype.bits % VECTOR_BITS == 0 for s in layout.strides),
                f"the blocks of {name} are not aligned to 16 bytes",
            )

    def drawback(self, problem: ConcatProblem, facts: DeviceFacts) -> str | None:
        return "a CPU only emulates sub-groups" if facts.kind == "cpu" else None

    def launches(self, problem: ConcatProblem, facts: DeviceFacts) -> list[Launch]:
        lines = feature_lines(problem)
        launches = []
        for run in lines.runs:
            bits = {"src": problem.views[run[0].name].dtype.bits, "dst": problem.dst.dtype.bits}
            is_aligned = all(part.start % lines.dst.block == 0 for part in run)
            positions = spatial_tile(lines, run, max(bits.values()), is_aligned)
            elements = positions * lines.dst.block // LANES
            count = str(elements) if elements > 1 else ""
            for source in line_sources(problem, facts, lines, run):
                source.define(ALIGNED=is_aligned, COUNT=count, src_word=_WORDS[bits["src"]])
                source.define(**{f"{side}_block": _WORDS[n] + count for side, n in bits.items()})
                items = declare_items(source, lines, 1, tile_rows=positions)
                group = min(_SUBGROUPS * LANES, facts.max_work_group)
                launches.append(
                    source.fixed_launch("gpu/intel/concat/blocked.cl", items * LANES, group)
                )
        return launches


def spatial_tile(lines: Lines, run: Sequence[Slice], bits: int, is_aligned: bool) -> int:
    """The positions of a sub-group. They divide the row, or the plane if no tensor pads rows."""
    block = lines.dst.block
    if any(layout.row_strides[0] != block for layout in (lines.dst, *(s.layout for s in run))):
        return 1
    positions = _ELEMENTS_PER_LANE[bits][not is_aligned] * LANES // block
    while lines.rows[0] % positions:
        positions //= 2
    return positions
