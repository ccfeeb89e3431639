"""The tensor-core kernel for few tokens."""

from collections.abc import Mapping

from ..._device_facts import DeviceFacts
from ..._dtypes import DType
from ..._extents import RUNTIME, ceil_div
from ..._memory_desc import MemoryDesc
from ..kernel import Grid, Kernel, Launch, require
from ..problem import GemmProblem
from ..source import Source
from ..view import View
from . import packed, tiles


class MmaDecode(Kernel[GemmProblem]):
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

    def launches(self, problem: GemmProblem, facts: DeviceFacts) -> list[Launch]:
        tile = tiles.decode_tile(problem, facts)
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
            PIECE=packed.units_per_piece(problem, tile.units),
            FOLDS_ZERO=packed.folds_zero(problem),
        )
        for name, neutral in zip(packed.PARAMETERS, (1, 0), strict=True):
            source.code(_quad_macros(name, problem.views.get(name), neutral))

        def grid(p: GemmProblem) -> Grid:
            groups = p.batch * ceil_div(p.m, 8 * tile.octets) * ceil_div(p.n, 32 * tile.strips)
            return (groups * 32 * tile.warps,), (32 * tile.warps,)

        return [source.launch("gpu/nvidia/decode.cl", "decode", grid)]


def _quad_macros(name: str, view: View | None, neutral: int) -> str:
    """`_quad` loads the bits of a lane's four columns, and `_of_quad` decodes one of them.

    They are apart so that nothing waits for the load until the value is needed.
    """
    if view is None:
        load, value = "(uint4)0", str(neutral)
    else:
        bits, padded = view.dtype.bits, view.axes[-1].padded
        if view.is_aligned(-1, 4) and padded % 4 == 0:
            word = {4: "ushort", 8: "uint", 16: "uint2", 32: "uint4"}[bits]
            at = f"(global const {word}*){name}_ptr + {name}_offset(b, k, min(n, {padded - 4})) / 4"
            load = f"(uint4)(*({at}){', 0' * (4 - max(1, bits // 8))})"
        else:
            cast = "as_uint" if view.dtype == DType.f32 else "(uint)"
            gets = (f"{name}_get({name}_offset(b, k, min(n + {r}, N - 1)))" for r in range(4))
            load, bits = f"(uint4)({', '.join(f'{cast}({get})' for get in gets)})", 32
        words = [f"(q).s{r * bits // 32} >> {r * bits % 32}" for r in range(4)]
        word = (
            f"((r) == 0 ? {words[0]} : (r) == 1 ? {words[1]} : (r) == 2 ? {words[2]} : {words[3]})"
        )
        raw = f"as_float({word})" if view.dtype == DType.f32 else f"({name}_t){word}"
        value = f"decode_{view.dtype}({raw}{' & 15' * (bits == 4)})"
    return f"#define {name}_quad(b, k, n) {load}\n#define {name}_of_quad(q, r) {value}"
