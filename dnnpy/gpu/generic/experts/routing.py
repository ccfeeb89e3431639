"""The kernels that sort tokens by expert, and that add the experts' results up again."""

import attrs

from ...._codegen.kernel import Grid, Kernel, Launch, require
from ...._codegen.problem import Problem
from ...._codegen.source import Source
from ...._core.device_facts import DeviceFacts
from ...._core.extents import Dims, ceil_div
from ..elementwise.elementwise import chunk_grid, chunks_per_item


@attrs.frozen(cache_hash=True, kw_only=True)
class SortProblem(Problem):
    kind = "sort_by_expert"

    @property
    def experts(self) -> int:
        return self.views["offsets"].extents[0]

    @property
    def is_empty(self) -> bool:
        return False  # With no tokens, there are still the offsets.

    def mergeable_axes(self) -> Dims:
        return ()


@attrs.frozen(cache_hash=True, kw_only=True)
class CombineProblem(Problem):
    kind = "combine_experts"

    softmax: bool

    def mergeable_axes(self) -> Dims:
        return ()


class CountingSort(Kernel[SortProblem]):
    name = "generic:sort_by_expert:counting"

    def check(self, problem: SortProblem, facts: DeviceFacts) -> None:
        needed = 8 * (problem.experts + _threads(facts))
        require(needed <= facts.local_memory, f"{problem.experts} experts do not fit local memory")

    def launches(self, problem: SortProblem, facts: DeviceFacts) -> list[Launch]:
        threads = _threads(facts)
        groups = facts.compute_units * (1 if facts.kind == "cpu" else 4)

        def share(p: SortProblem) -> int:
            return max(1, ceil_div(p.m, groups))

        def grid(p: SortProblem) -> Grid:
            return (max(1, ceil_div(p.m, share(p))) * threads,), (threads,)

        source = Source(problem, facts, epilogue=False)
        source.define(THREADS=threads, EXPERTS=problem.experts)
        source.value("CHOICES", lambda p: p.views["indices"].extents[1] or 1)
        source.value("SHARE", share, per_call=True)
        return [source.launch("gpu/generic/experts/sort.cl", "sort_by_expert", grid)]


class CombineVector(Kernel[CombineProblem]):
    name = "generic:combine_experts:vector"

    def launches(self, problem: CombineProblem, facts: DeviceFacts) -> list[Launch]:
        source = Source(problem, facts)
        source.define(SPAN=chunks_per_item(facts), SOFTMAX=problem.softmax)
        source.value("CHOICES", lambda p: p.views["positions"].extents[1])
        source.value("ROWS", lambda p: p.views["src"].extents[0], per_call=True)
        path = "gpu/generic/experts/combine.cl"
        return [source.launch(path, "combine_experts", lambda p: chunk_grid(p, p.n, facts))]


def _threads(facts: DeviceFacts) -> int:
    return 1 if facts.kind == "cpu" else min(256, facts.max_work_group)


SORT, COMBINE = (CountingSort(),), (CombineVector(),)
