"""Attention for few queries and a long cache."""

from ...._codegen.attention_problem import AttentionProblem
from ...._codegen.attention_tiles import Tiling, check_tileable
from ...._codegen.kernel import Kernel, Launch, require
from ...._core.device_facts import DeviceFacts

_THREADS = 128
_GROUPS_PER_UNIT = 2
_MAX_TILE_ROWS = 8
_FEW_ROWS = 16
_MAX_SPLIT_KEYS = 1024


class AttentionDecode(Kernel[AttentionProblem]):
    name = "generic:sdpa:decode"

    def check(self, problem: AttentionProblem, facts: DeviceFacts) -> None:
        check_tileable(problem, facts)
        for name in ("key", "value"):
            view, scales = problem.views[name], problem.views.get(f"{name}_scales")
            size = view.extents[3]
            require(size % 8 == 0, f"{name}'s head size, {size}, is not a multiple of 8")
            require(f"{name}_zero_points" not in problem.views, f"{name} has zero points")
            run = scales.run(3) if scales else size
            require(run % 8 == 0, f"{name}'s scales change every {run} columns")

    def drawback(self, problem: AttentionProblem, facts: DeviceFacts) -> str | None:
        if problem.rows > _FEW_ROWS:
            return f"{problem.rows} rows share each key, and it would read the keys several times"
        return None

    def launches(self, problem: AttentionProblem, facts: DeviceFacts) -> list[Launch]:
        lanes = max(4, 1 << (max(problem.head_size, problem.n) // 8 - 1).bit_length())
        rows = min(problem.rows, _MAX_TILE_ROWS)
        bits = max(problem.key.dtype.bits, problem.value.dtype.bits)
        steps = 8 if rows <= 4 and bits <= 16 else 4  # As many as the registers hold.
        tiling = Tiling(
            rows=rows,
            keys=steps * _THREADS // lanes,
            threads=_THREADS,
            resident=_GROUPS_PER_UNIT * facts.compute_units,
            max_split_keys=_MAX_SPLIT_KEYS,
        )
        source = tiling.source(problem, facts)
        source.define(LANES=lanes, STEPS=steps)
        return tiling.launches(source, problem, facts, "gpu/generic/attention/decode.cl")
