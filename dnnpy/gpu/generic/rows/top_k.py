"""The largest elements of each row."""

import attrs

from ...._codegen.kernel import Grid, Kernel, Launch, flat_grid, require
from ...._codegen.problem import Problem
from ...._codegen.source import Source
from ...._core.device_facts import DeviceFacts
from ...._core.dtypes import DType
from ...._core.extents import RUNTIME, Dims, ceil_div

_FILE = "gpu/generic/rows/top_k.cl"
_GROUP = 256
_GROUPS_PER_UNIT = 8
_LONGEST_UNSPLIT_ROW = 8192
"""Up to here, a second launch costs more than it saves."""


@attrs.frozen(cache_hash=True, kw_only=True)
class TopKProblem(Problem):
    """`dst` takes the columns of src's `k` largest elements, and `values`, if any, the elements."""

    kind = "top_k"

    @property
    def n(self) -> int:
        return self.views["src"].extents[-1]

    @property
    def k(self) -> int:
        return self.dst.extents[-1]

    def mergeable_axes(self) -> Dims:
        return tuple(range(len(self.dst.extents) - 2))


def _source(problem: TopKProblem, facts: DeviceFacts) -> Source[TopKProblem]:
    source = Source(problem, facts, epilogue=False)
    source.value("K", lambda p: p.k)
    return source


class TopKByGroup(Kernel[TopKProblem]):
    name = "generic:top_k:group"

    def check(self, problem: TopKProblem, facts: DeviceFacts) -> None:
        require(facts.max_work_group >= _GROUP, f"work-groups end at {facts.max_work_group} items")

    def drawback(self, problem: TopKProblem, facts: DeviceFacts) -> str | None:
        return "barriers are slow on a CPU" if facts.kind == "cpu" else None

    def launches(self, problem: TopKProblem, facts: DeviceFacts) -> list[Launch]:
        lanes = _GROUP
        if problem.n != RUNTIME:
            lanes = min(_GROUP, 1 << (ceil_div(problem.n, 8) - 1).bit_length())

        def groups(p: TopKProblem) -> int:
            return ceil_div(p.batch * p.m, _GROUP // lanes)

        def splits(p: TopKProblem) -> int:
            filling = ceil_div(_GROUPS_PER_UNIT * facts.compute_units, groups(p))
            return min(ceil_div(p.n, 8 * lanes), filling) if p.n > _LONGEST_UNSPLIT_ROW else 1

        def joined_rows(p: TopKProblem) -> int:
            return groups(p) if splits(p) > 1 else 0

        source = _source(problem, facts)
        source.define(LANES=lanes)
        source.value("SPLITS", splits, per_call=True)
        source.scratch("candidates", DType.s64, lambda p: joined_rows(p) * splits(p) * p.k)
        return [
            source.launch(_FILE, "top_k", lambda p: _grid(groups(p) * splits(p))),
            source.launch(_FILE, "join_splits", lambda p: _grid(joined_rows(p))),
        ]


def _grid(groups: int) -> Grid:
    return (groups * _GROUP,), (_GROUP,)


class TopKRef(Kernel[TopKProblem]):
    name = "generic:top_k:ref"

    def launches(self, problem: TopKProblem, facts: DeviceFacts) -> list[Launch]:
        def grid(p: TopKProblem) -> Grid:
            rows = p.batch * p.m
            # A CPU runs a whole work-group on one core.
            return ((rows,), (1,)) if facts.kind == "cpu" else flat_grid(rows, facts)

        return [_source(problem, facts).launch(_FILE, "top_k_ref", grid)]


TOP_K = (TopKByGroup(), TopKRef())
