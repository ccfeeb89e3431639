"""The tensor-core kernel for few tokens."""

from collections.abc import Mapping

from ..._device_facts import DeviceFacts
from ..._extents import RUNTIME, ceil_div
from ..._memory_desc import MemoryDesc
from ..kernel import Grid, Launch, require
from ..problem import GemmProblem
from ..source import Source
from ..tunable import TunableGemm
from . import packed, tiles


class MmaDecode(TunableGemm[tiles.DecodeTile]):
    name = "nvidia:gemm:mma_decode"

    def layouts(self, problem: GemmProblem, facts: DeviceFacts) -> Mapping[str, MemoryDesc]:
        return packed.preferred_layouts(problem) if facts.nvidia_sm else {}

    def check(self, problem: GemmProblem, facts: DeviceFacts) -> None:
        packed.require_tensor_cores(problem, facts)
        src, weights = problem.src, problem.weights
        require(src.dtype in packed.HALF_TYPES, f"src is {src.dtype}, not f16 or bf16")
        require(RUNTIME not in (problem.n, problem.k), "N or K is RUNTIME")
        if weights.dtype == src.dtype:
            require(
                weights.is_aligned(-2, 8) and problem.k % 8 == 0,
                f"weights {weights.desc} are not aligned runs of 8 along K",
            )
        else:
            require(packed.wants_packing(problem), f"weights are {weights.dtype}, src {src.dtype}")
            require(packed.is_packed(problem), f"weights are {weights.desc.tag}: ask for 'any'")
        packed.require_fusable_parameters(problem)

    def drawback(self, problem: GemmProblem, facts: DeviceFacts) -> str | None:
        if problem.rows > tiles.DECODE_ROWS:
            return f"M={problem.rows} is above {tiles.DECODE_ROWS}: it would reread the weights"
        return None

    def candidates(self, problem: GemmProblem, facts: DeviceFacts) -> list[tiles.DecodeTile]:
        return tiles.decode_tiles(problem, facts)

    def launches(self, problem: GemmProblem, facts: DeviceFacts) -> list[Launch]:
        tile = self.tile(problem, facts)
        dtype = problem.src.dtype
        source = Source(problem, facts)
        packed.define_half(source, dtype)
        source.define(
            MMA=f'"m16n8k16.row.col.f32.{dtype}.{dtype}.f32"',
            OCTETS=tile.octets,
            STRIPS=tile.strips,
            WARPS=tile.warps,
            UNITS=tile.units,
            PREFETCHES=tile.prefetches,
            COPIES_TOKENS=tile.copies_tokens,
            PIECE=packed.units_per_piece(problem, tile.units),
            FOLDS_ZERO=packed.folds_zero(problem),
        )
        packed.declare_quads(source, problem)

        def grid(p: GemmProblem) -> Grid:
            groups = p.batch * ceil_div(p.m, 8 * tile.octets) * ceil_div(p.n, 32 * tile.strips)
            return (groups * 32 * tile.warps,), (32 * tile.warps,)

        return [source.launch("gpu/nvidia/decode.cl", "decode", grid)]
