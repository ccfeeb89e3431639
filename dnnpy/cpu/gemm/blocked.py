"""The CPU gemm for any types and layouts."""

from ..._codegen.kernel import Launch
from ..._codegen.problem import RAGGED_K, GemmProblem
from ..._codegen.source import Source
from ..._core.device_facts import DeviceFacts
from ..._core.dtypes import DType
from ..._core.extents import round_up
from .tiles import (
    Blocking,
    CpuGemm,
    has_integer_operands,
    has_panel_runs,
    has_runs,
    lanes,
    requested_lines,
    weights_k_group,
)


class GemmBlocked(CpuGemm):
    name = "cpu:gemm:blocked"
    features = CpuGemm.features | {RAGGED_K}

    def launches(self, problem: GemmProblem, facts: DeviceFacts) -> list[Launch]:
        source = Source(problem, facts)
        height, width = register_tile(problem.rows, facts)
        source.define(
            PACKING=1,
            IN_PLACE=width == 4 and _needs_no_decoding(problem) and has_panel_runs(problem, facts),
            REQUESTS=requested_lines(problem, facts, (height, width), 1),
            RAGGED_K=problem.is_ragged_k,
            HEIGHT=height,
            WIDTH=width,
            K_GROUP=weights_k_group(problem),
            SHORT_PAIRS=has_integer_operands(problem) and _fits_shorts(problem),
            WEIGHTS_BY_COLUMNS=has_runs(problem.weights, -2, facts),
        )
        blocking = Blocking(
            height=height,
            max_rows=24 * lanes(facts),  # CPUs with AVX-512 have 1 MB of L2 or more.
            max_columns=384,
            depth=2048 // lanes(facts),  # A slice of the panel fits L1.
            facts=facts,
        )
        return [blocking.launch(source, problem, "gemm_blocked")]


def _needs_no_decoding(problem: GemmProblem) -> bool:
    has_parameters = any(name.startswith("weights_") for name in problem.views)
    return problem.weights.dtype == DType.f32 and not (has_parameters or problem.is_ragged_k)


def _fits_shorts(problem: GemmProblem) -> bool:
    zero_points = (problem.views.get(f"{name}_zero_points") for name in ("src", "weights"))
    return all(view is None or view.dtype.bits <= 8 for view in zero_points)


def register_tile(rows: int, facts: DeviceFacts) -> tuple[int, int]:
    """Rows and vectors that fill three quarters of the registers, or fewer to spare padding."""
    height = rows if rows <= 6 else 4 if rows <= 16 and round_up(rows, 4) < round_up(rows, 6) else 6
    if 16 < rows < 64 and round_up(rows, 5) < 0.95 * round_up(rows, 6):
        height = 5
    return height, 4 if height <= 2 or lanes(facts) == 16 else 2
