"""Rotary position embedding."""

import attrs

from ...._codegen.kernel import Grid, Kernel, Launch, flat_grid, require
from ...._codegen.problem import Problem
from ...._codegen.source import Source
from ...._core.device_facts import DeviceFacts
from ...._core.extents import Dims, is_multiple, product
from .elementwise import chunk_grid, chunks_per_item

_FILE = "gpu/generic/elementwise/rope.cl"


@attrs.frozen(cache_hash=True, kw_only=True)
class RopeProblem(Problem):
    """`cos` and `sin` have axes of their own, (position, pair), so nothing folds."""

    kind = "rope"
    interleaved: bool
    token_axis: int

    @property
    def pairs(self) -> int:
        return self.views["cos"].extents[1]

    def mergeable_axes(self) -> Dims:
        return ()


def _source(problem: RopeProblem, facts: DeviceFacts) -> Source[RopeProblem]:
    source = Source(problem, facts)
    source.define(INTERLEAVED=problem.interleaved)
    source.value("PAIRS", lambda p: p.pairs)
    source.value("POSITIONS", lambda p: p.views["cos"].extents[0], per_call=True)
    batch = source.batch_indices("dst")
    token = [*batch, "m"][problem.token_axis]
    position = f"(long)position_get(0) + {token}"
    if positions := problem.views.get("positions"):
        at = f"0, 0, {token}" if len(positions.extents) == 1 else "b, m, 0"
        position = f"positions_get(positions_offset({at}))"
    source.code(f"#define POSITION(b, m) ({position})")
    return source


class RopeVector(Kernel[RopeProblem]):
    name = "generic:rope:vector"

    def check(self, problem: RopeProblem, facts: DeviceFacts) -> None:
        pairs = problem.pairs
        require(is_multiple(pairs, 8), f"the tables' width, {pairs!r}, is not a multiple of 8")

    def launches(self, problem: RopeProblem, facts: DeviceFacts) -> list[Launch]:
        source = _source(problem, facts)
        source.define(SPAN=chunks_per_item(facts))
        return [source.launch(_FILE, "rope_vector", lambda p: chunk_grid(p, p.n - p.pairs, facts))]


class RopeRef(Kernel[RopeProblem]):
    name = "generic:rope:ref"

    def launches(self, problem: RopeProblem, facts: DeviceFacts) -> list[Launch]:
        def grid(p: RopeProblem) -> Grid:
            return flat_grid(product((p.batch, p.m, p.n - p.pairs)), facts)

        return [_source(problem, facts).launch(_FILE, "rope_ref", grid)]


ROPE = (RopeVector(), RopeRef())
