"""The Intel gemm that decodes its weights in registers."""

from ...._codegen.kernel import Launch, require
from ...._codegen.problem import GemmProblem
from ...._core.device_facts import DeviceFacts
from ...._core.extents import RUNTIME, ceil_div
from ..subgroups import LANES
from .tile import (
    PANEL,
    IntelGemm,
    Scaling,
    parameter_k_group,
    scale_k_group,
    tile_grid,
    tile_source,
)

_TILE_ROWS = (1, 4, 8)
_MAX_SLICES = 16
_SHORTEST_SLICE = 128
_THREADS_PER_UNIT = 8
_TYPICAL_EXTENT = 4096


class GemmTiled(IntelGemm):
    name = "intel:gemm:tiled"

    def check(self, problem: GemmProblem, facts: DeviceFacts) -> None:
        super().check(problem, facts)
        require(
            not (problem.sums_integers and _scaling(problem) == Scaling.PER_WEIGHT),
            f"exact sums need scale groups in multiples of {LANES}, not {scale_k_group(problem)}",
        )

    def launches(self, problem: GemmProblem, facts: DeviceFacts) -> list[Launch]:
        rows, scaling = _tile_rows(problem), _scaling(problem)
        slices = _slices(problem, facts, rows)
        source = tile_source(problem, facts, rows, scaling, step=LANES)
        k_group = parameter_k_group(problem)
        if k_group % LANES:
            k_group = scale_k_group(problem) if scaling == Scaling.PER_K_GROUP else 0
        source.define(SLICES=slices, K_GROUP=k_group)
        return [
            source.launch(
                "gpu/intel/gemm/tiled.cl", "gemm_tiled", lambda p: tile_grid(p, rows, slices)
            )
        ]


def _scaling(problem: GemmProblem) -> Scaling:
    k_group = scale_k_group(problem)
    if k_group == 0:
        return Scaling.AT_END
    return Scaling.PER_WEIGHT if k_group % LANES else Scaling.PER_K_GROUP


def _tile_rows(problem: GemmProblem) -> int:
    # Two sets of eight sums leave no registers for integer products, or a zero point for each k.
    needs_more = problem.sums_integers or parameter_k_group(problem) % LANES
    is_crowded = needs_more and _scaling(problem) == Scaling.PER_K_GROUP
    heights = _TILE_ROWS[:-1] if is_crowded else _TILE_ROWS
    return next((rows for rows in heights if problem.rows <= rows), heights[-1])


def _slices(problem: GemmProblem, facts: DeviceFacts, rows: int) -> int:
    """The most sub-groups, in powers of two, that have hardware threads and room to share K."""
    n, k = (_TYPICAL_EXTENT if extent == RUNTIME else extent for extent in (problem.n, problem.k))
    tiles = max(problem.batch, 1) * ceil_div(problem.rows, rows) * ceil_div(n, PANEL)
    limit = min(
        _MAX_SLICES,
        k // _SHORTEST_SLICE,
        facts.compute_units * _THREADS_PER_UNIT // tiles,
        facts.max_work_group // LANES,
        facts.local_memory // 8 // (rows * PANEL * 4),  # Eight work-groups fit side by side.
    )
    return 1 << max(limit, 1).bit_length() - 1
