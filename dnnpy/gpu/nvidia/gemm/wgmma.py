"""The gemm for Hopper."""

from ...._codegen.kernel import Grid, Launch, require
from ...._codegen.problem import GemmProblem
from ...._codegen.source import Source
from ...._core.device_facts import DeviceFacts
from ...._core.dtypes import DType
from ...._core.extents import RUNTIME, ceil_div, round_up
from .. import limits, ptx_edits
from ..wgmma_macro import wgmma_macro
from . import packed, tiles
from .operands import Operands, choose_operands
from .tiled import STAGING_PER_THREAD, TiledKernel, declare_tiles, stage_bytes
from .tiles import Shape, Tile

_MIN_STAGES = 3
"""See `prepare_scales` in wgmma_loader.h."""
_MAX_STAGES = 16
_BARRIER_BYTES = 16 * _MAX_STAGES


class Wgmma(TiledKernel):
    name = "nvidia:gemm:wgmma"
    has_fp8 = True

    def check(self, problem: GemmProblem, facts: DeviceFacts) -> None:
        limits.require_wgmma(facts)
        require(limits.has_wgmma(facts), f"driver {facts.driver} cannot make tensor maps; 545 can")
        operands = choose_operands(problem, facts, self.has_fp8)
        if problem.src.patches:
            is_plain = not (operands.is_packed or operands.is_fp8 or operands.element_bytes == 4)
            require(
                is_plain,
                f"it takes no {problem.src.dtype} patches with {problem.weights.dtype} weights",
            )

    def shapes(self, problem: GemmProblem, facts: DeviceFacts, operands: Operands) -> tiles.Shapes:
        if operands.has_byte_tokens:
            return tiles.WGMMA_BYTES
        if operands.scales_stages:  # A product must not straddle two blocks of the weights' scales.
            return tuple(shape for shape in tiles.WGMMA_DENSE if shape.n != 192)
        return tiles.WGMMA_PACKED if operands.is_packed else tiles.WGMMA_DENSE

    def gemm_launch(
        self, problem: GemmProblem, facts: DeviceFacts, operands: Operands, tile: Tile, shape: Shape
    ) -> Launch:
        tile = _trimmed(problem, operands, tile)
        slices = 2 if operands.is_packed and tile.n == 64 and not operands.has_byte_tokens else 1
        groups = min(2, tile.n * slices // 64) if operands.is_packed else tile.m // 64
        if _stages(problem, facts, operands, tile, groups) < _MIN_STAGES:
            tile = tile._replace(k_bytes=tile.k_bytes // 2)
        resident = facts.compute_units
        source = Source(problem, facts)
        work_count = declare_tiles(source, problem, operands, tile, shape, facts.compute_units)
        # The assemblers of CUDA 12.3 and 12.4 take a map's strides in units of 16 bytes.
        source.define(MAP_STRIDE_UNIT=16 if facts.cuda_version < (12, 5) else 1)
        stages = _stages(problem, facts, operands, tile, groups)
        source.define(GROUPS=groups, SLICES=slices, STAGES=stages)
        limits.declare_shared(source, facts, limits.shared_limit(facts))
        source.scratch("maps", DType.u8, lambda _: 512 * resident + 128)
        promotes = _promotes(problem, operands)
        width = tile.m if operands.is_packed else tile.n
        if promotes and width > 128:
            width //= 2  # The registers hold the tile's sums only one and a half times.
        if operands.has_byte_tokens and width >= 64:
            width //= 2  # One half is scaled while the other is multiplied.
        is_ragged = operands.is_packed and problem.n % 8 != 0
        source.define(PROMOTES=promotes, WGMMA_N=width, RAGGED_SCALES=is_ragged)
        source.code(_wgmma_macro(problem, operands, width))

        def grid(p: GemmProblem) -> Grid:
            threads = 128 * (groups + 1)
            return (min(work_count(p), resident) * threads,), (threads,)

        return source.launch(
            "gpu/nvidia/gemm/wgmma.cl", "wgmma_gemm", grid, binary_edits=ptx_edits.WGMMA
        )


def _trimmed(problem: GemmProblem, operands: Operands, tile: Tile) -> Tile:
    """Tokens come in steps of 8, and the tiles' heights in steps of 16."""
    if not operands.is_packed or operands.has_byte_tokens or problem.is_ragged:
        return tile
    lower = tile._replace(m=tile.m - 8)
    fits = problem.m != RUNTIME and ceil_div(problem.m, lower.m) == ceil_div(problem.m, tile.m)
    return lower if fits else tile


def _stages(
    problem: GemmProblem, facts: DeviceFacts, operands: Operands, tile: Tile, groups: int
) -> int:
    stage = stage_bytes(problem, operands, tile)
    if operands.is_packed:
        units = tile.k_bytes // operands.element_bytes // packed.UNIT
        stage += 8 * tile.n * packed.scale_groups(problem, units)
    room = limits.shared_limit(facts) - _BARRIER_BYTES - 128 * groups * STAGING_PER_THREAD
    return min(_MAX_STAGES, room // round_up(stage, 1024))


def _promotes(problem: GemmProblem, operands: Operands) -> bool:
    return operands.is_fp8 and (problem.accumulation != "any" or operands.scales_stages)


def _wgmma_macro(problem: GemmProblem, operands: Operands, width: int) -> str:
    a, b = operands.src, operands.weights
    options = "" if problem.sums_integers else ", 1, 1"
    if operands.is_packed:
        a, b = b, a
        options += ", 0" * (not operands.has_byte_tokens)
    elif a.dtype.bits == 16:
        options += f", {a.is_transposed:d}, {b.is_transposed:d}"
    types = f"{'s32' if problem.sums_integers else 'f32'}.{a.ptx_type}.{b.ptx_type}"
    k = 32 // operands.element_bytes
    return wgmma_macro("wgmma", width, k, types, operands.is_packed, options)
