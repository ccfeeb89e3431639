"""Attention for prompts on Intel's matrix engines, for each width that they come in."""

import itertools
from typing import NamedTuple

from ...._codegen.attention_problem import AttentionProblem
from ...._codegen.attention_tiles import Tiling, check_tileable
from ...._codegen.kernel import Launch, Refusal, require
from ...._core.device_facts import DeviceFacts
from ...._core.extents import ceil_div, round_up
from ..xmx import HALF_TYPES, XmxKernel, holds_exactly, resident_subgroups

_MAX_HEAD_SIZE = 256
_MAX_OWN_COLUMNS = 128
"""Of dst, for one sub-group: their sums take half of its registers."""
_MAX_LOCAL_BYTES = 64 * 1024
"""Half of a core's, so that one work-group multiplies while another loads."""
_FEW_ROWS = 16


class Tile(NamedTuple):
    rows: int
    keys: int

    def local_bytes(self, problem: AttentionProblem) -> int:
        head_size, value_size = round_up(problem.head_size, 16), _parts(problem) * _own(problem)
        return 2 * ((self.rows + self.keys) * head_size + self.keys * value_size)


class _AttentionXmx(XmxKernel[AttentionProblem]):
    def check(self, problem: AttentionProblem, facts: DeviceFacts) -> None:
        self.require_device(facts)
        check_tileable(problem, facts)
        half, views = problem.query.dtype, problem.views
        require(half in HALF_TYPES, f"query is {half}, not f16 or bf16")
        require("query_scales" not in views, "query has scales")
        for name in ("query", "key", "value"):
            size, dtype = views[name].extents[3], views[name].dtype
            require(size <= _MAX_HEAD_SIZE, f"{name}'s head size, {size}, is over {_MAX_HEAD_SIZE}")
            require(holds_exactly(half, dtype), f"{name} is {dtype}, which {half} cannot hold")
            require(
                f"{name}_zero_points" not in views or f"{name}_scales" in views,
                f"{name} has zero points, and no scales that would allow its rounding",
            )
        self._tile(problem, facts)

    def drawback(self, problem: AttentionProblem, facts: DeviceFacts) -> str | None:
        if problem.rows <= _FEW_ROWS:
            return f"only {problem.rows} rows share each key, too few to repay local memory"
        return None

    def launches(self, problem: AttentionProblem, facts: DeviceFacts) -> list[Launch]:
        tile, half = self._tile(problem, facts), problem.query.dtype
        threads = tile.rows * _parts(problem)
        tiling = Tiling(
            rows=tile.rows,
            keys=tile.keys,
            threads=threads,
            resident=ceil_div(resident_subgroups(facts, large_grf=True) * self.lanes, threads),
            # A split must read several times the bytes of the partial sums that it writes.
            min_split_keys=4 * tile.rows,
        )
        source = tiling.source(problem, facts)
        self.define_fragments(source, facts, (half, half), large_grf=True)
        source.define(OWN_COLUMNS=_own(problem), PARTS=_parts(problem))
        for name in ("query", "key", "value"):
            is_plain = problem.views[name].dtype == half and f"{name}_scales" not in problem.views
            source.define(**{f"{name}_IS_PLAIN": is_plain})
        return tiling.launches(source, problem, facts, "gpu/intel/attention/xmx.cl")

    def _tile(self, problem: AttentionProblem, facts: DeviceFacts) -> Tile:
        has_spare_registers = _own(problem) <= 64 and "mask" not in problem.views
        lengths = (64, 32) if has_spare_registers else (32,)
        for strips, keys in itertools.product((16, 8, 4, 2, 1), lengths):
            tile = Tile(strips * self.lanes, keys)
            if (
                tile.rows < 2 * max(problem.rows, self.lanes)
                and tile.rows * _parts(problem) <= min(256, facts.max_work_group // 2)
                and tile.local_bytes(problem) <= min(facts.local_memory, _MAX_LOCAL_BYTES)
            ):
                return tile
        raise Refusal(f"no tile of head sizes {problem.head_size} and {problem.n} fits")


class AttentionXmx8(_AttentionXmx):
    name = "intel:sdpa:xmx8"
    lanes = 8


class AttentionXmx16(_AttentionXmx):
    name = "intel:sdpa:xmx16"
    lanes = 16


def _parts(problem: AttentionProblem) -> int:
    """The sub-groups that share the columns of the same rows."""
    return ceil_div(problem.n, _MAX_OWN_COLUMNS)


def _own(problem: AttentionProblem) -> int:
    return round_up(ceil_div(problem.n, _parts(problem)), 8)
