"""Attention for NVIDIA GPUs from sm_75 on: one kernel file, in three sizes of tile."""

import abc
from collections.abc import Iterator
from typing import NamedTuple

from ...._codegen.attention_problem import AttentionProblem
from ...._codegen.attention_tiles import Tiling, check_tileable
from ...._codegen.kernel import Kernel, Launch, Refusal, require
from ...._codegen.problem import MAX_INDEX
from ...._codegen.source import Source
from ...._core.device_facts import DeviceFacts
from ...._core.dtypes import DType
from ...._core.extents import RUNTIME, product
from .. import limits

_MAX_HEAD_SIZE = 256
_DECODE_ROWS = 16
_MAX_SPLIT_KEYS = 1024
_WARPS_PER_UNIT = 8
"""As many as the registers hold, at up to 255 for each thread."""
_LONE_WARPS_PER_UNIT = 10
"""Decoding a cache that needs no conversion takes fewer."""
_ARRAY_REGISTERS = 190
"""For accumulators and loads in flight. The rest hold fragments and addresses."""
_BLACKWELL_ARRAY_REGISTERS = 180
"""Its assembler spills sooner."""


class Tile(NamedTuple):
    warps: int
    row_blocks: int
    """Of 16 rows, for each warp."""
    keys: int

    @property
    def rows(self) -> int:
        return 16 * self.warps * self.row_blocks

    def shared_bytes(self, problem: AttentionProblem) -> int:
        return 2 * ((self.rows + self.keys) * (problem.head_size + 8) + self.keys * (problem.n + 8))

    def registers(self, problem: AttentionProblem, facts: DeviceFacts) -> int:
        """An estimate of those that a thread's arrays take, set by where ptxas begins to spill."""
        scores = self.row_blocks * self.keys // 2
        count = self.row_blocks * problem.n // 2 + scores
        count += 4 * scores * ("mask" in problem.views) + scores // 2 * bool(problem.softcap)
        passes = self.keys // (4 * self.warps)
        if not copies_async(problem, facts):
            for view in (problem.key, problem.value):
                words = -(-view.extents[3] // 64) * max(8, view.dtype.bits) // 4
                count += passes * (words + 1) * (1 if view.is_aligned(3, 8) else 2)
        return count + 2 * passes + 12 * ("block_table" in problem.views)


class _MmaAttention(Kernel[AttentionProblem]):
    @abc.abstractmethod
    def candidates(self, problem: AttentionProblem, facts: DeviceFacts) -> Iterator[Tile]:
        """Best first."""

    def shared_limit(self, facts: DeviceFacts) -> int:
        return facts.local_memory

    def tile(self, problem: AttentionProblem, facts: DeviceFacts) -> Tile:
        is_blackwell = facts.nvidia_sm > limits.HOPPER
        registers = _BLACKWELL_ARRAY_REGISTERS if is_blackwell else _ARRAY_REGISTERS
        for tile in self.candidates(problem, facts):
            fits = tile.shared_bytes(problem) <= self.shared_limit(facts)
            if fits and tile.registers(problem, facts) <= registers:
                return tile
        raise Refusal(f"no tile of head sizes {problem.head_size} and {problem.n} fits")

    def check(self, problem: AttentionProblem, facts: DeviceFacts) -> None:
        check_tensor_cores(problem, facts)
        self.tile(problem, facts)

    def launches(self, problem: AttentionProblem, facts: DeviceFacts) -> list[Launch]:
        tile, half = self.tile(problem, facts), problem.query.dtype
        shared = limits.shared_per_unit(facts)
        is_decode = tile.rows == _DECODE_ROWS
        is_async = copies_async(problem, facts)
        warps = _LONE_WARPS_PER_UNIT if is_decode and is_async else _WARPS_PER_UNIT
        groups = min(warps // tile.warps, shared // (tile.shared_bytes(problem) + 1024))
        tiling = Tiling(
            rows=tile.rows,
            keys=tile.keys,
            threads=32 * tile.warps,
            resident=groups * facts.compute_units,
            # A split must read several times the bytes of the partial sums that it writes.
            min_split_keys=(4 if is_decode else 8) * tile.rows,
            max_split_keys=_MAX_SPLIT_KEYS if is_decode else MAX_INDEX,
        )
        source = tiling.source(problem, facts)
        define_operands(source, problem)
        source.define(
            MMA=limits.mma_instruction(facts, half, half),
            ROW_BLOCKS=tile.row_blocks,
            COPIES_ASYNC=is_async,
        )
        edits = limits.declare_shared(source, facts, tile.shared_bytes(problem))
        return tiling.launches(source, problem, facts, "gpu/nvidia/attention/mma.cl", edits)


class MmaDecode(_MmaAttention):
    name = "nvidia:sdpa:mma_decode"

    def candidates(self, problem: AttentionProblem, facts: DeviceFacts) -> Iterator[Tile]:
        yield from (Tile(1, 1, 32), Tile(1, 1, 16))

    def drawback(self, problem: AttentionProblem, facts: DeviceFacts) -> str | None:
        if problem.rows > _DECODE_ROWS:
            return f"{problem.rows} rows share each key, and its tile has {_DECODE_ROWS}"
        return None


class Mma(_MmaAttention):
    name = "nvidia:sdpa:mma"

    def candidates(self, problem: AttentionProblem, facts: DeviceFacts) -> Iterator[Tile]:
        """Two row blocks halve the reads of shared memory, if there are rows to fill the GPU."""
        rows = product((problem.batch, problem.m))
        if problem.rows > 64 and (rows == RUNTIME or rows >= 128 * facts.compute_units):
            yield from (Tile(4, 2, 64), Tile(4, 2, 48), Tile(4, 2, 32))
        yield from (Tile(4, 1, 64), Tile(4, 1, 48), Tile(4, 1, 32), Tile(2, 1, 16))


class MmaLarge(Mma):
    """`Mma` with more shared memory than OpenCL reports, where two such work-groups fit."""

    name = "nvidia:sdpa:mma_large"

    def shared_limit(self, facts: DeviceFacts) -> int:
        return limits.shared_limit(facts, resident=2)

    def check(self, problem: AttentionProblem, facts: DeviceFacts) -> None:
        limits.require_tensor_cores(facts)
        most = self.shared_limit(facts)
        require(most > facts.local_memory, f"a work-group gets only {most} bytes of shared memory")
        super().check(problem, facts)
        needed = self.tile(problem, facts).shared_bytes(problem)
        require(needed > facts.local_memory, f"the best tile needs only {needed} bytes")


def check_tensor_cores(problem: AttentionProblem, facts: DeviceFacts) -> None:
    limits.require_tensor_cores(facts)
    check_tileable(problem, facts)
    half, views = problem.query.dtype, problem.views
    require(half in (DType.f16, DType.bf16), f"query is {half}, not f16 or bf16")
    limits.require_tensor_cores(facts, half)
    require("query_scales" not in views, "query has scales")
    for name in ("query", "key", "value"):
        size, dtype = views[name].extents[3], views[name].dtype
        require(
            size % 16 == 0 and size <= _MAX_HEAD_SIZE,
            f"{name}'s head size, {size}, is not a multiple of 16 up to {_MAX_HEAD_SIZE}",
        )
        require(dtype == half or dtype.bits <= 8, f"{name} is {dtype}, and query {half}")
        require(f"{name}_zero_points" not in views, f"{name} has zero points")
        scales = views.get(f"{name}_scales")
        require(not (scales and scales.varies(3)), f"{name}'s scales change within a head")


def define_operands(source: Source[AttentionProblem], problem: AttentionProblem) -> None:
    half = problem.query.dtype
    source.define(HALF=f'"{half}"', IS_BF16=half == DType.bf16, RAW_SCORES=_has_raw_scores(problem))


def copies_async(problem: AttentionProblem, facts: DeviceFacts) -> bool:
    return facts.nvidia_sm >= limits.AMPERE and all(
        problem.views[name].dtype == problem.query.dtype
        and problem.views[name].is_aligned(3, 8)
        and not problem.views[name].axes[3].blocks
        and f"{name}_scales" not in problem.views
        for name in ("key", "value")
    )


def _has_raw_scores(problem: AttentionProblem) -> bool:
    """Whether the largest dot product has the largest score."""
    return problem.scale > 0 and not problem.softcap and "mask" not in problem.views
