"""The Intel gemm for many rows, which shares decompressed weights in local memory."""

from ...._codegen.kernel import Launch, require
from ...._codegen.problem import GemmProblem
from ...._core.device_facts import DeviceFacts
from ..subgroups import LANES
from .tile import PANEL, IntelGemm, Scaling, scale_k_group, tile_grid, tile_source

_ROWS = 8
_SUBGROUPS = 8
_DEPTH = 64
_LOCAL_BYTES = _DEPTH * PANEL * 4
_FEWEST_ROWS = 241
"""Where OpenVINO's GPU plugin turns to local memory; we have no measurement of our own."""


class GemmSlm(IntelGemm):
    name = "intel:gemm:slm"

    def check(self, problem: GemmProblem, facts: DeviceFacts) -> None:
        super().check(problem, facts)
        require(
            facts.local_memory >= _LOCAL_BYTES,
            f"the device has {facts.local_memory} bytes of local memory, not {_LOCAL_BYTES}",
        )
        require(
            facts.max_work_group >= _SUBGROUPS * LANES,
            f"work-groups hold {facts.max_work_group} work-items, not {_SUBGROUPS * LANES}",
        )
        require(
            not (problem.sums_integers and scale_k_group(problem)),
            f"integer sums are scaled in groups of {scale_k_group(problem)}",
        )

    def drawback(self, problem: GemmProblem, facts: DeviceFacts) -> str | None:
        if problem.weights.dtype.bits != 4:
            return f"{problem.weights.dtype} weights decode too cheaply to be worth sharing"
        if problem.rows < _FEWEST_ROWS:
            return f"M={problem.rows} is below {_FEWEST_ROWS}, which repays the barriers"
        return super().drawback(problem, facts)

    def launches(self, problem: GemmProblem, facts: DeviceFacts) -> list[Launch]:
        # A grouped scale costs less here, once for the whole work-group, than after each group.
        scaling = Scaling.PER_WEIGHT if scale_k_group(problem) else Scaling.AT_END
        source = tile_source(problem, facts, _ROWS, scaling, step=_DEPTH // _SUBGROUPS)
        source.define(SUBGROUPS=_SUBGROUPS, DEPTH=_DEPTH)
        return [
            source.launch(
                "gpu/intel/gemm/slm.cl",
                "gemm_slm",
                lambda p: tile_grid(p, _ROWS * _SUBGROUPS, _SUBGROUPS),
            )
        ]
