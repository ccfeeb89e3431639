"""The gemm that accepts everything."""

from ...._codegen.kernel import Kernel, Launch, flat_grid
from ...._codegen.problem import BLOCK_FEATURES, PATCHES, RAGGED, RAGGED_K, GemmProblem
from ...._codegen.source import Source
from ...._core.device_facts import DeviceFacts


class GemmRef(Kernel[GemmProblem]):
    name = "generic:gemm:ref"
    features = BLOCK_FEATURES | {PATCHES, RAGGED, RAGGED_K}

    def launches(self, problem: GemmProblem, facts: DeviceFacts) -> list[Launch]:
        source = Source(problem, facts)
        source.define(K_GROUP=problem.k_common_group or "K", RAGGED_K=problem.is_ragged_k)
        return [
            source.launch(
                "gpu/generic/gemm/ref.cl",
                "gemm_ref",
                lambda p: flat_grid(p.row_tiles(1) * p.n, facts),
            )
        ]
