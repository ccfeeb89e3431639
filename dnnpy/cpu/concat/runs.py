"""Concat by contiguous runs, for CPUs."""

from ..._codegen.concat_lines import (
    declare_items,
    feature_lines,
    line_sources,
    merged_lines,
    padded_end,
)
from ..._codegen.concat_problem import ConcatProblem
from ..._codegen.kernel import Kernel, Launch, require
from ..._core.device_facts import DeviceFacts
from ..._core.extents import ceil_div

_TILE_BYTES = 16384


class ConcatCpuLines(Kernel[ConcatProblem]):
    name = "generic:concat:cpu_lines"
    lines = staticmethod(merged_lines)

    def check(self, problem: ConcatProblem, facts: DeviceFacts) -> None:
        require(facts.kind == "cpu", f"{facts.name} is not a CPU")
        self.lines(problem)

    def launches(self, problem: ConcatProblem, facts: DeviceFacts) -> list[Launch]:
        lines = self.lines(problem)
        elements = _TILE_BYTES * 8 // problem.dst.dtype.bits
        launches = []
        for run in lines.runs:
            # The tile is the same for all launches, so that they share a program.
            columns = min(elements, lines.dst.block or lines.padded_length)
            rows = elements // columns
            for source in line_sources(problem, facts, lines, run):
                source.define(TILE_COLUMNS=f"(offset_t){source.size('tile_columns', columns)}")
                length = lines.dst.block or padded_end(source, lines) - source.start
                items = declare_items(source, lines, ceil_div(length, columns), tile_rows=rows)
                launches.append(source.fixed_launch("cpu/concat/runs.cl", items, 1))
        return launches


class ConcatCpuFeatures(ConcatCpuLines):
    name = "generic:concat:cpu_features"
    writes_padding = True
    lines = staticmethod(feature_lines)
