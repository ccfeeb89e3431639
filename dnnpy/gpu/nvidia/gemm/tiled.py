"""What the two tiled tensor-core kernels share: the choice of a tile, split K and stage sizes."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from ...._codegen.epilogue import fetching_epilogue_source
from ...._codegen.kernel import Launch
from ...._codegen.problem import BLOCK_FEATURES, PATCHES, RAGGED, GemmProblem
from ...._codegen.source import Source
from ...._codegen.tunable import TunableGemm
from ...._core.device_facts import DeviceFacts
from ...._core.dtypes import DType
from ...._core.extents import RUNTIME, ceil_div, round_up
from ...._core.memory_desc import MemoryDesc
from . import images, packed, tiles
from .operands import Operands, choose_operands, declare_operands
from .repack import copy_launches
from .tiles import Schedule, Shape, Tile

STAGING_PER_THREAD = 4096 // 32
"""The bytes of shared memory through which the sums leave; see tile_epilogue.h."""
_FEW_ROWS = 8
_WORDS_PER_SPLIT_TILE = 12 * 8
"""Up to 12 warps each meet the other splits in a sector of their own; see split_k.h."""


class TiledKernel(TunableGemm[Tile]):
    fuses_glu = True
    features = BLOCK_FEATURES | {PATCHES, RAGGED}
    has_fp8: ClassVar[bool]

    @abc.abstractmethod
    def shapes(
        self, problem: GemmProblem, facts: DeviceFacts, operands: Operands
    ) -> tiles.Shapes: ...

    @abc.abstractmethod
    def gemm_launch(
        self, problem: GemmProblem, facts: DeviceFacts, operands: Operands, tile: Tile, shape: Shape
    ) -> Launch: ...

    def layouts(self, problem: GemmProblem, facts: DeviceFacts) -> Mapping[str, MemoryDesc]:
        return packed.preferred_layouts(problem) if facts.nvidia_sm else {}

    def check(self, problem: GemmProblem, facts: DeviceFacts) -> None:
        choose_operands(problem, facts, self.has_fp8)

    def drawback(self, problem: GemmProblem, facts: DeviceFacts) -> str | None:
        # With bytes, the gemv that comes next is bound by its arithmetic sooner.
        if problem.rows <= _FEW_ROWS and (
            problem.rows <= _FEW_ROWS // 2
            or problem.src.dtype.bits > 8
            or choose_operands(problem, facts, self.has_fp8).weights.is_copied
        ):
            return f"M={problem.rows} would leave its tiles nearly empty"
        if problem.n != RUNTIME and problem.n < _FEW_ROWS:
            return f"N={problem.n} would leave its tiles nearly empty"
        return None

    def candidates(self, problem: GemmProblem, facts: DeviceFacts) -> Sequence[Tile]:
        operands = choose_operands(problem, facts, self.has_fp8)
        shapes = self.shapes(problem, facts, operands)
        return [*tiles.ranked(shapes, problem, facts, operands.element_bytes)]

    def launches(self, problem: GemmProblem, facts: DeviceFacts) -> list[Launch]:
        operands = choose_operands(problem, facts, self.has_fp8)
        own = images.over_copy(problem) if operands.src.needs_images else problem
        tile = self.tile(problem, facts)
        shape = next(s for s in self.shapes(problem, facts, operands) if s[:3] == tile[:3])
        gemm = self.gemm_launch(own, facts, operands, tile, shape)
        return [*copy_launches(problem, facts, operands), gemm]


def declare_tiles(
    source: Source[GemmProblem],
    problem: GemmProblem,
    operands: Operands,
    tile: Tile,
    shape: Shape,
    units: int,
) -> Callable[[GemmProblem], int]:
    """Returns how many work items a call has on `units` multiprocessors."""

    def schedule(p: GemmProblem) -> Schedule:
        if p.is_ragged:
            return Schedule(p.row_tiles(tile.m) * ceil_div(p.n, tile.n), 0, 1)
        k_bytes = p.k * operands.element_bytes
        if p.m == problem.rows and RUNTIME not in (problem.batch, problem.k, problem.n):
            return tile.schedule(p.batch, p.m, p.n, k_bytes, shape.resident * units)
        # The tile's splits were chosen for other extents, whose last wave was fuller or thinner.
        return tiles.fastest_schedule(shape, p.batch, p.m, p.n, k_bytes, units)

    declare_operands(source, problem, operands)
    tile_k = tile.k_bytes // operands.element_bytes
    source.define(TILE_M=tile.m, TILE_N=tile.n, TILE_K=tile_k, HAS_EPILOGUE=problem.has_epilogue)
    if operands.is_packed:
        packed.define_decoder(source, problem, tile_k // packed.UNIT)
    source.value("WHOLE_TILES", lambda p: schedule(p).whole_tiles, per_call=True)
    source.value("SPLITS", lambda p: schedule(p).splits, per_call=True)
    sums = round_up(tile.m, 32) * tile.n  # A work-group's runs cover up to 32 rows at once.
    source.scratch("partial", DType.f32, lambda p: schedule(p).split_count * sums)
    source.split_k_workspace(lambda p: schedule(p).split_tiles * _WORDS_PER_SPLIT_TILE)
    source.late_code(fetching_epilogue_source(problem))
    return lambda p: schedule(p).whole_tiles + schedule(p).split_count


def stage_bytes(problem: GemmProblem, operands: Operands, tile: Tile | Shape) -> int:
    """The shared memory that the operands of one stage take."""
    bits = problem.weights.dtype.bits if operands.is_packed else operands.weights.dtype.bits
    return tile.k_bytes * (tile.m + tile.n * bits // (8 * operands.element_bytes))
