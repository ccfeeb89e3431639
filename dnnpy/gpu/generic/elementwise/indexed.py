"""Gather and scatter along one axis."""

from typing import ClassVar

import attrs

from ...._codegen.kernel import Grid, Kernel, Launch, flat_grid
from ...._codegen.problem import Problem
from ...._codegen.source import Source
from ...._core.device_facts import DeviceFacts
from ...._core.extents import Dims
from .elementwise import chunk_grid, chunks_per_item

_FILE = "gpu/generic/elementwise/indexed.cl"


@attrs.frozen(cache_hash=True, kw_only=True)
class IndexedProblem(Problem):
    """src and dst differ in the extent of `axis`, which is -2 or -1. Nothing folds."""

    walked: ClassVar[str]
    """The view that has one entry for each index."""
    indexed: ClassVar[str]
    axis: int

    @property
    def m(self) -> int:
        return (1, *self.views[self.walked].extents)[-2]

    @property
    def n(self) -> int:
        return self.views[self.walked].extents[-1]

    def mergeable_axes(self) -> Dims:
        return ()

    def fixed_axes(self, name: str) -> Dims | None:
        return (-1,) if self.axis == -2 else ()


@attrs.frozen(cache_hash=True, kw_only=True)
class GatherProblem(IndexedProblem):
    kind = "gather"
    walked, indexed = "dst", "src"


@attrs.frozen(cache_hash=True, kw_only=True)
class ScatterProblem(IndexedProblem):
    kind = "scatter"
    walked, indexed = "src", "dst"


def _source(problem: IndexedProblem, facts: DeviceFacts) -> Source[IndexedProblem]:
    source = Source(problem, facts, epilogue=False)
    source.define(SCATTER=problem.indexed == "dst", BY_ROWS=problem.axis == -2)
    source.value("LIMIT", lambda p: p.views[p.indexed].extents[p.axis], per_call=True)
    return source


class IndexedVector(Kernel[IndexedProblem]):
    def launches(self, problem: IndexedProblem, facts: DeviceFacts) -> list[Launch]:
        source = _source(problem, facts)
        source.define(SPAN=chunks_per_item(facts))
        return [source.launch(_FILE, "indexed_vector", lambda p: chunk_grid(p, p.n, facts))]


class IndexedRef(Kernel[IndexedProblem]):
    def launches(self, problem: IndexedProblem, facts: DeviceFacts) -> list[Launch]:
        def grid(p: Problem) -> Grid:
            return flat_grid(p.batch * p.m * p.n, facts)

        return [_source(problem, facts).launch(_FILE, "indexed_ref", grid)]


class GatherVector(IndexedVector):
    name = "generic:gather:vector"


class GatherRef(IndexedRef):
    name = "generic:gather:ref"


class ScatterVector(IndexedVector):
    name = "generic:scatter:vector"


class ScatterRef(IndexedRef):
    name = "generic:scatter:ref"


GATHER = (GatherVector(), GatherRef())
SCATTER = (ScatterVector(), ScatterRef())
