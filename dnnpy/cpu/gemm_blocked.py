"""The CPU gemm for any types and layouts."""

from .._device_facts import DeviceFacts
from .._extents import round_up
from ..gpu.kernel import Launch
from ..gpu.problem import GemmProblem
from ..gpu.source import Source
from .tiles import Blocking, CpuGemm, has_runs_of_eight, weights_piece


class GemmBlocked(CpuGemm):
    name = "cpu:gemm:blocked"

    def launches(self, problem: GemmProblem, facts: DeviceFacts) -> list[Launch]:
        source = Source(problem, facts)
        piece = weights_piece(problem)
        source.define(
            PIECE=piece,
            WEIGHTS_BY_COLUMNS=has_runs_of_eight(problem.weights, -2) and piece % 8 == 0,
        )
        blocking = Blocking(
            height=_height(problem.rows),
            max_rows=192,
            max_columns=384,
            depth=256,
            facts=facts,
        )
        return [blocking.launch(source, problem, "gemm_blocked")]


def _height(rows: int) -> int:
    """Six rows fill 16 vector registers; fewer are taken where that spares padding."""
    if rows <= 6:
        return rows
    return 4 if rows <= 16 and round_up(rows, 4) < round_up(rows, 6) else 6
