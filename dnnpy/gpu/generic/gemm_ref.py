"""The gemm that accepts everything."""

from ..._device_facts import DeviceFacts
from ..kernel import Kernel, Launch, flat_grid
from ..problem import GemmProblem
from ..source import Source


class GemmRef(Kernel[GemmProblem]):
    name = "generic:gemm:ref"

    def launches(self, problem: GemmProblem, facts: DeviceFacts) -> list[Launch]:
        source = Source(problem, facts)
        source.define(PIECE=problem.k_piece or "K")
        return [
            source.launch(
                "gpu/generic/gemm_ref.cl",
                "gemm_ref",
                lambda p: flat_grid(p.batch * p.m * p.n, facts),
            )
        ]
