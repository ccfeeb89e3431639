"""The gemm for NVIDIA GPUs from sm_75 on."""

from ...._codegen.kernel import Grid, Launch
from ...._codegen.problem import GemmProblem
from ...._codegen.source import Source
from ...._core.device_facts import DeviceFacts
from .. import limits, ptx_edits
from . import packed, tiles
from .operands import Operands
from .tiled import STAGING_PER_THREAD, TiledKernel, declare_tiles, stage_bytes
from .tiles import Shape, Tile

_MIN_STAGES, _MAX_STAGES = 3, 5
_STAGES_VIA_REGISTERS = 2


class Mma(TiledKernel):
    name = "nvidia:gemm:mma"
    has_fp8 = False

    def shapes(self, problem: GemmProblem, facts: DeviceFacts, operands: Operands) -> tiles.Shapes:
        shapes = tiles.MMA_PACKED if operands.is_packed else tiles.MMA_DENSE
        if operands.has_byte_tokens:
            shapes = tiles.MMA_BYTES
        if _is_via_registers(facts) or problem.src.patches:
            # Cells on their way, or patches, leave no room for the largest tiles' sums.
            shapes = tuple(s for s in shapes if s.m * s.k_bytes <= 2**13 and s.n <= 128)
        return tuple(s for s in shapes if _stages(problem, facts, operands, s))

    def gemm_launch(
        self, problem: GemmProblem, facts: DeviceFacts, operands: Operands, tile: Tile, shape: Shape
    ) -> Launch:
        source = Source(problem, facts)
        work_count = declare_tiles(source, problem, operands, tile, shape, facts.compute_units)
        types = (operands.src.ptx_type, operands.weights.ptx_type)
        stages = _stages(problem, facts, operands, shape)
        threads = 256 // shape.resident  # A multiprocessor's registers hold eight warps.
        source.define(
            MMA=limits.mma_instruction(facts, *(types[::-1] if operands.is_packed else types)),
            STAGES=stages,
            WARPS=threads // 32,
            VIA_REGISTERS=_is_via_registers(facts),
        )
        if operands.is_packed:
            packed.declare_quads(source, problem)
        shared = max(stages * stage_bytes(problem, operands, tile), threads * STAGING_PER_THREAD)
        source.define(SHARED_BYTES=shared)
        edits = limits.declare_shared(source, facts, shared)
        if _is_via_registers(facts):  # Or the assembler spills, to fit more of the small stages.
            edits += (ptx_edits.resident(shape.resident),)

        def grid(p: GemmProblem) -> Grid:
            return (work_count(p) * threads,), (threads,)

        return source.launch("gpu/nvidia/gemm/mma.cl", "mma_gemm", grid, binary_edits=edits)


def _is_via_registers(facts: DeviceFacts) -> bool:
    return facts.nvidia_sm < limits.AMPERE


def _stages(problem: GemmProblem, facts: DeviceFacts, operands: Operands, shape: Shape) -> int:
    """0 if too few fit."""
    fitting = limits.shared_limit(facts, shape.resident) // stage_bytes(problem, operands, shape)
    if _is_via_registers(facts):
        return _STAGES_VIA_REGISTERS
    return min(fitting, _MAX_STAGES) if fitting >= _MIN_STAGES else 0
