"""The kernels of reductions and group norm. tiles.h explains the names."""

import attrs

from ...._codegen.kernel import Grid, Launch, flat_grid, require
from ...._codegen.source import Source
from ...._core.device_facts import DeviceFacts
from ...._core.dtypes import DType
from ...._core.extents import RUNTIME, ceil_div
from ..roles import GROUP, ByGroup, OfKind, Serial, lanes_for
from .problems import GroupNormProblem, ReducingProblem

_STEPS_PER_LANE = 8
_CHUNKS_SIDE_BY_SIDE = 32
_GROUPS_PER_UNIT = 8
_CPU_ITEMS_PER_UNIT = 4
_CHUNKS_PER_CPU_ITEM = 2048
_LEAST_CPU_ROWS = 32
_HELD_ALONG_ROWS, _MOST_HELD = 4, 512
_LONGEST_SUM = 1024
"""The most terms that one lane adds in a row. Longer sums are split, and so lose less."""


@attrs.frozen
class _Tiling:
    group: int
    lanes: int
    held: int
    wanted_groups: int
    """To fill the device."""

    def tasks(self, p: ReducingProblem) -> int:
        return p.outputs * (1 if p.along_rows else ceil_div(p.chunks, self.held))

    def least_steps(self, p: ReducingProblem) -> int:
        """That are worth a work-group."""
        if self.group > 1:
            return 2 * _STEPS_PER_LANE * self.lanes
        return max(_LEAST_CPU_ROWS, _CHUNKS_PER_CPU_ITEM // (1 if p.along_rows else self.held))

    def split_steps(self, p: ReducingProblem) -> int:
        wanted = ceil_div(self.wanted_groups, ceil_div(self.tasks(p) * self.lanes, self.group))
        splits = min(wanted, p.steps // self.least_steps(p))
        longest = _LONGEST_SUM * self.lanes * (self.held if p.along_rows else 1)
        return ceil_div(p.steps, max(splits, ceil_div(p.steps, longest)))

    def splits(self, p: ReducingProblem) -> int:
        return ceil_div(p.steps, self.split_steps(p))

    def tasks_each(self, p: ReducingProblem) -> int:
        return min(self.tasks(p), ceil_div(self.least_steps(p), self.split_steps(p)))

    def groups_per_split(self, p: ReducingProblem) -> int:
        each = self.group // self.lanes if self.group > 1 else self.tasks_each(p)
        return ceil_div(self.tasks(p), each)

    def join_lanes(self, p: ReducingProblem) -> int:
        return lanes_for(ceil_div(self.splits(p) * p.results_per_join, 4), self.group)

    def grid(self, p: ReducingProblem) -> Grid:
        return (self.splits(p) * self.groups_per_split(p) * self.group,), (self.group,)

    def partials(self, p: ReducingProblem) -> int:
        is_joined = self.splits(p) > 1 or isinstance(p, GroupNormProblem)
        return p.results * self.splits(p) * p.parts * is_joined

    def join_grid(self, p: ReducingProblem) -> Grid:
        items = p.results // p.results_per_join * self.join_lanes(p) * bool(self.partials(p))
        return (ceil_div(items, self.group) * self.group,), (self.group,)


def _source(problem: ReducingProblem, facts: DeviceFacts) -> Source[ReducingProblem]:
    source = Source(problem, facts)
    row_axes = len(problem.src.extents) - 1 - problem.kept
    source.define(**problem.constants(), ALONG_ROWS=problem.along_rows, REDUCED_ROW_AXES=row_axes)
    source.value("OUTPUTS", lambda p: p.outputs, per_call=True)
    source.value("ROWS", lambda p: p.rows, per_call=row_axes == 1)
    source.value("COLUMNS", lambda p: p.columns)
    source.value("SHEET_ROWS", lambda p: (1, *p.src.extents)[-2] or 1, per_call=row_axes < 2)
    return source


def _launches(problem: ReducingProblem, facts: DeviceFacts, tiling: _Tiling) -> list[Launch]:
    source = _source(problem, facts)
    source.define(GROUP=tiling.group, LANES=tiling.lanes, HELD=tiling.held, TASKS_EACH=1)
    if tiling.group == 1:
        source.value("TASKS_EACH", tiling.tasks_each, per_call=True)
    source.value("STEPS", lambda p: p.steps, per_call=True)
    source.value("SPLITS", tiling.splits, per_call=True)
    source.value("SPLIT_STEPS", tiling.split_steps, per_call=True)
    source.value("GROUPS_PER_SPLIT", tiling.groups_per_split, per_call=True)
    source.value("JOIN_LANES", tiling.join_lanes, per_call=True)
    real, is_given = DType.f64 if problem.uses_f64 else DType.f32, "mean" in problem.views
    source.scratch("partials", real, lambda p: 1 if is_given else max(1, tiling.partials(p)))
    grids = {} if is_given else {"reduce_tiles": tiling.grid, "join_splits": tiling.join_grid}
    if isinstance(problem, GroupNormProblem):
        source.scratch("statistics", real, lambda p: 3 * p.results // p.results_per_join)
        grids["normalize_tiles"] = tiling.grid
    return [source.launch(problem.file, entry, grid) for entry, grid in grids.items()]


class TilesByGroup(ByGroup[ReducingProblem]):
    def check(self, problem: ReducingProblem, facts: DeviceFacts) -> None:
        super().check(problem, facts)
        values = GROUP * problem.parts * (1 if problem.along_rows else 8)
        need, limit = values * (8 if problem.uses_f64 else 4), facts.local_memory
        require(need <= limit, f"it needs {need} bytes of local memory, and the limit is {limit}")

    def launches(self, problem: ReducingProblem, facts: DeviceFacts) -> list[Launch]:
        lanes = 32
        if problem.steps != RUNTIME:
            lanes = lanes_for(ceil_div(problem.steps, _STEPS_PER_LANE))
        if not problem.along_rows:
            chunks = _CHUNKS_SIDE_BY_SIDE if problem.chunks == RUNTIME else problem.chunks
            lanes = min(lanes, GROUP // lanes_for(chunks, _CHUNKS_SIDE_BY_SIDE))
        tiling = _Tiling(GROUP, lanes, 1, _GROUPS_PER_UNIT * facts.compute_units)
        return _launches(problem, facts, tiling)


class TilesSerial(Serial[ReducingProblem]):
    def launches(self, problem: ReducingProblem, facts: DeviceFacts) -> list[Launch]:
        held = _HELD_ALONG_ROWS
        if not problem.along_rows:  # As much of a row as lies side by side.
            blocks = problem.src.axes[-1].blocks
            chunks = ceil_div(blocks[-1].size, 8) if blocks else problem.chunks
            held = _MOST_HELD if chunks == RUNTIME else min(chunks, _MOST_HELD)
        tiling = _Tiling(1, 1, held, _CPU_ITEMS_PER_UNIT * facts.compute_units)
        return _launches(problem, facts, tiling)


class TilesRef(OfKind[ReducingProblem]):
    suffix = "ref"

    def launches(self, problem: ReducingProblem, facts: DeviceFacts) -> list[Launch]:
        def grid(p: ReducingProblem) -> Grid:
            return flat_grid(p.results // p.results_per_join, facts)

        return [_source(problem, facts).launch(problem.file, "reduce_ref", grid)]


REDUCTION, GROUP_NORM = (
    (TilesByGroup(kind), TilesSerial(kind), TilesRef(kind)) for kind in ("reduction", "group_norm")
)
