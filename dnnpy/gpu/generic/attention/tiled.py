"""Flash attention for any GPU, in any types and layouts."""

from ...._codegen.attention_problem import AttentionProblem
from ...._codegen.attention_tiles import Tiling, check_tileable
from ...._codegen.kernel import Kernel, Launch, Refusal
from ...._core.device_facts import DeviceFacts
from ...._core.extents import round_up

_THREADS = 128
_GROUPS_PER_UNIT = 4
_TILES = ((64, 32), (32, 32), (32, 16), (16, 16), (16, 8))
"""Rows and keys, best first."""
_MAX_LOCAL_BYTES = 48 * 1024


class AttentionTiled(Kernel[AttentionProblem]):
    name = "generic:sdpa:tiled"

    def check(self, problem: AttentionProblem, facts: DeviceFacts) -> None:
        check_tileable(problem, facts)
        _tiling(problem, facts)

    def launches(self, problem: AttentionProblem, facts: DeviceFacts) -> list[Launch]:
        tiling = _tiling(problem, facts)
        source = tiling.source(problem, facts)
        return tiling.launches(source, problem, facts, "gpu/generic/attention/tiled.cl")


def _tiling(problem: AttentionProblem, facts: DeviceFacts) -> Tiling:
    size, limit = max(problem.head_size, problem.n), min(facts.local_memory, _MAX_LOCAL_BYTES)
    for rows, keys in _TILES:
        floats = (rows + keys) * (round_up(size, 8) + 4) + rows * (keys + 9)
        if 4 * floats < limit and rows < 2 * max(problem.rows, 16):
            return Tiling(
                rows=rows,
                keys=keys,
                threads=_THREADS,
                resident=_GROUPS_PER_UNIT * facts.compute_units,
                min_split_keys=4 * rows,
            )
    raise Refusal(f"no tile of head size {size} fits {limit} bytes of local memory")
