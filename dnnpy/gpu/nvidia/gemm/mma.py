"""The gemm for NVIDIA GPUs from sm_80 on."""

from ...._codegen.kernel import Grid, Launch
from ...._codegen.problem import PATCHES, GemmProblem
from ...._codegen.source import Source
from ...._core.device_facts import DeviceFacts
from . import packed, tiles
from .operands import Operands
from .tiled import TiledKernel, declare_tiles, stage_bytes
from .tiles import Tile

_MAX_STAGES = 5
_THREADS = 128


class Mma(TiledKernel):
    name = "nvidia:gemm:mma"
    features = TiledKernel.features | {PATCHES}
    has_fp8 = False
    groups_per_unit = 2

    def shapes(self, operands: Operands) -> tiles.Shapes:
        return tiles.MMA_PACKED if operands.is_packed else tiles.MMA_DENSE

    def gemm_launch(
        self, problem: GemmProblem, facts: DeviceFacts, operands: Operands, tile: Tile
    ) -> Launch:
        source = Source(problem, facts)
        resident = self.groups_per_unit * facts.compute_units
        work_count = declare_tiles(source, problem, operands, tile, resident)
        sums = "s32" if problem.sums_integers else "f32"
        types = f"{sums}.{operands.src.ptx_type}.{operands.weights.ptx_type}.{sums}"
        source.define(
            MMA=f'"m16n8k{32 // operands.element_bytes}.row.col.{types}"',
            # No more than the device reports, since only Hopper is known to allow more.
            STAGES=min(_MAX_STAGES, facts.local_memory // stage_bytes(problem, operands, tile)),
        )
        if operands.is_packed:
            packed.declare_quads(source, problem)

        def grid(p: GemmProblem) -> Grid:
            return (work_count(p) * _THREADS,), (_THREADS,)

        return source.launch("gpu/nvidia/gemm/mma.cl", "mma_gemm", grid)
