"""Sums the rows of a matrix: the gradient of a bias."""

import attrs

from ...._codegen.kernel import Kernel, Launch
from ...._codegen.problem import Problem
from ...._codegen.source import Source
from ...._core.device_facts import DeviceFacts
from ...._core.extents import Dims, round_up

_COLUMNS = 16


@attrs.frozen(cache_hash=True, kw_only=True)
class ColumnSumsProblem(Problem):
    """`dst[n] = sum over r of src[r, n]`."""

    kind = "reduction"

    def mergeable_axes(self) -> Dims:
        return ()


class ColumnSums(Kernel[ColumnSumsProblem]):
    name = "generic:reduction:ref"

    def launches(self, problem: ColumnSumsProblem, facts: DeviceFacts) -> list[Launch]:
        columns = min(_COLUMNS, facts.max_work_group)
        slices = min(16, facts.max_work_group // columns)
        source = Source(problem, facts)
        source.define(COLUMNS=columns, SLICES=slices)
        source.value("ROWS", lambda p: p.views["src"].extents[0], per_call=True)
        return [
            source.launch(
                "gpu/generic/reduction/column_sums.cl",
                "column_sums",
                lambda p: ((round_up(p.n, columns), slices), (columns, slices)),
            )
        ]


COLUMN_SUMS = (ColumnSums(),)
