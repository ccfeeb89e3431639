"""The attention that accepts every problem."""

from ...._codegen.attention_problem import AttentionProblem
from ...._codegen.attention_tiles import Tiling
from ...._codegen.kernel import Grid, Kernel, Launch, flat_grid
from ...._core.device_facts import DeviceFacts
from ...._core.extents import ceil_div

_TILING = Tiling(rows=1, keys=1, threads=1)


class AttentionRef(Kernel[AttentionProblem]):
    name = "generic:sdpa:ref"

    def launches(self, problem: AttentionProblem, facts: DeviceFacts) -> list[Launch]:
        def grid(p: AttentionProblem) -> Grid:
            return flat_grid(_TILING.tiles(p) * ceil_div(p.n, 8), facts)

        source = _TILING.source(problem, facts)
        return [source.launch("gpu/generic/attention/ref.cl", "attention", grid)]
