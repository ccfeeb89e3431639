"""The gemm for Hopper."""

from collections.abc import Mapping

from ..._device_facts import DeviceFacts
from ..._dtypes import DType
from ..._memory_desc import MemoryDesc
from ..kernel import Grid, Kernel, Launch, require
from ..problem import GemmProblem
from ..source import Source
from . import packed, tiles
from .operands import Operands, choose_operands, copy_launches
from .tiled import declare_tiles, stage_bytes, tiled_drawback
from .tiles import Tile

_SHARED_BYTES = 227 * 1024 - 512
_MAX_STAGES = 12


class Wgmma(Kernel[GemmProblem]):
    name = "nvidia:gemm:wgmma"

    def layouts(self, problem: GemmProblem, facts: DeviceFacts) -> Mapping[str, MemoryDesc]:
        return packed.preferred_layouts(problem) if facts.nvidia_sm else {}

    def check(self, problem: GemmProblem, facts: DeviceFacts) -> None:
        require(facts.nvidia_sm == 90, f"{facts.name} is not an NVIDIA Hopper GPU (sm_90)")
        choose_operands(problem, facts, has_fp8=True)

    def drawback(self, problem: GemmProblem, facts: DeviceFacts) -> str | None:
        return tiled_drawback(problem, choose_operands(problem, facts, has_fp8=True))

    def launches(self, problem: GemmProblem, facts: DeviceFacts) -> list[Launch]:
        operands = choose_operands(problem, facts, has_fp8=True)
        tile = tiles.wgmma_tile(problem, facts, operands.is_packed)
        groups = tile.n // 128 if operands.is_packed else tile.m // 64
        resident = facts.compute_units
        source = Source(problem, facts)
        work_count = declare_tiles(source, problem, operands, tile, resident)
        stage = stage_bytes(problem, operands, tile)
        source.define(
            GROUPS=groups, STAGES=min(_MAX_STAGES, (_SHARED_BYTES - groups * 16384) // stage)
        )
        source.scratch("maps", DType.u8, lambda _: 256 * resident + 128)
        source.code(_wgmma_macro(problem, operands, tile))

        def grid(p: GemmProblem) -> Grid:
            threads = 128 * (groups + 1)
            return (min(work_count(p), resident) * threads,), (threads,)

        edits = (
            (b".target sm_90", b".target sm_90a"),
            (b"//sm90a ", b""),
            # setmaxnreg needs to know how many registers the kernel starts with.
            (b".reqntid", b".minnctapersm 1\n.reqntid"),
        )
        gemm = source.launch("gpu/nvidia/wgmma.cl", "wgmma_gemm", grid, binary_edits=edits)
        return [*copy_launches(problem, facts, operands), gemm]


def _wgmma_macro(problem: GemmProblem, operands: Operands, tile: Tile) -> str:
    """`wgmma(sums, a, b)`. It names every register of the sums, so it has to be generated."""
    a, b = operands.src, operands.weights
    width = tile.m if operands.is_packed else tile.n
    count = width // 2
    if operands.is_packed:
        a_text = "{" + ", ".join(f"%{count + i}" for i in range(4)) + f"}}, %{count + 4}"
        inputs = '"r"((a).x), "r"((a).y), "r"((a).z), "r"((a).w), "l"(b)'
        options = ", 1, 1, 0"
    else:
        a_text, inputs = f"%{count}, %{count + 1}", '"l"(a), "l"(b)'
        options = "" if problem.sums_integers else ", 1, 1"
        if a.dtype.bits == 16:
            options += f", {a.is_transposed:d}, {b.is_transposed:d}"
    shape = f"m64n{width}k{32 // operands.element_bytes}"
    types = f"{'s32' if problem.sums_integers else 'f32'}.{a.ptx_type}.{b.ptx_type}"
    registers = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f"SUM_REGISTER((sums)[{i}])" for i in range(count))
    return (
        f'#define wgmma(sums, a, b) __asm__ volatile(SM90A "wgmma.mma_async.sync.aligned.{shape}.'
        f'{types} {{{registers}}}, {a_text}, 1{options};\\n" : {outputs} : {inputs})'
    )
