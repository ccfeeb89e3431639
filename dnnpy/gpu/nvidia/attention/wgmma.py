"""Attention for long prompts on Hopper."""

from ...._codegen.attention_problem import AttentionProblem
from ...._codegen.attention_tiles import Tiling
from ...._codegen.kernel import Kernel, Launch, require
from ...._core.device_facts import DeviceFacts
from ...._core.extents import ceil_div
from .. import limits, ptx_edits
from ..wgmma_macro import wgmma_macro
from .mma import check_tensor_cores, copies_async, define_operands

_ROWS = 128
_STAGES = 2


class Wgmma(Kernel[AttentionProblem]):
    name = "nvidia:sdpa:wgmma"

    def check(self, problem: AttentionProblem, facts: DeviceFacts) -> None:
        limits.require_wgmma(facts)
        check_tensor_cores(problem, facts)
        require(
            copies_async(problem, facts),
            "key and value are not aligned, unscaled rows of query's type",
        )

    def drawback(self, problem: AttentionProblem, facts: DeviceFacts) -> str | None:
        if problem.rows <= _ROWS // 2:
            return f"{problem.rows} rows share each key, and its tile has {_ROWS}"
        return None

    def launches(self, problem: AttentionProblem, facts: DeviceFacts) -> list[Launch]:
        # Wide values, or a mask's loads, leave the registers room for only half the scores.
        keys = 64 if max(problem.head_size, problem.n) > 128 or "mask" in problem.views else 128
        tiling = Tiling(
            rows=_ROWS,
            keys=keys,
            threads=384,
            resident=facts.compute_units,
            min_split_keys=4 * _ROWS,
        )
        source = tiling.source(problem, facts)
        define_operands(source, problem)
        source.define(STAGES=_STAGES)
        key_atoms, value_atoms = (ceil_div(size, 64) for size in (problem.head_size, problem.n))
        lines = _ROWS * key_atoms + _STAGES * keys * (key_atoms + value_atoms)
        limits.declare_shared(source, facts, 128 * lines + 32 * _STAGES)
        types = "f32" + f".{problem.query.dtype}" * 2
        source.code(wgmma_macro("wgmma_scores", keys, 16, types, False, ", 1, 1, 0, 0"))
        source.code(wgmma_macro("wgmma_values", problem.n, 16, types, True, ", 1, 1, 1"))
        return tiling.launches(
            source, problem, facts, "gpu/nvidia/attention/wgmma.cl", ptx_edits.WGMMA
        )
