"""What the CPU gemms share: the packed layouts, the problems they take, and tile.h's constants."""

import functools
import math
from collections.abc import Mapping

import attrs

from ..._codegen.kernel import Grid, Kernel, Launch, require
from ..._codegen.problem import BLOCK_FEATURES, PATCHES, RAGGED, GemmProblem
from ..._codegen.source import Source
from ..._codegen.view import View
from ..._core.axes import Axis
from ..._core.device_facts import DeviceFacts
from ..._core.dtypes import DType
from ..._core.extents import RUNTIME, ceil_div, round_up
from ..._core.memory_desc import MemoryDesc
from ..._core.tags import AXIS_LETTERS, Block
from ...attrs.post_ops import glu_of

Tile = tuple[int, int]
"""Rows and columns."""

WITHIN_BF16 = (DType.bf16, DType.f8_e4m3, DType.f8_e5m2)
_NIBBLE_TYPES = (DType.u4, DType.s4)
_NATIVE_PLATFORMS = ("Intel", "Portable Computing Language")
_FEWEST_PRODUCTS = 2**16
"""Less work costs more to start than another core gains."""
_PACKING_ROWS, _PACKING_COLUMNS = 16, 32
"""A tile reads its weights in the time of so many more rows, and its src in so many columns'."""
_LATENESS = 0.25
"""The share of a tile by which the last core is expected to trail the others."""


class CpuGemm(Kernel[GemmProblem]):
    fuses_glu = True
    features = BLOCK_FEATURES | {PATCHES, RAGGED}

    def layouts(self, problem: GemmProblem, facts: DeviceFacts) -> Mapping[str, MemoryDesc]:
        """Each panel is one run of memory, row by row; 4-bit integers go 8 rows to a word."""
        weights = problem.weights
        dims, panel = weights.desc.dims, panel_columns(facts)
        if RUNTIME in dims or dims[-1] < panel // 2:
            return {}
        *batch, k, n = list(AXIS_LETTERS[: len(dims)])
        if weights.dtype in _NIBBLE_TYPES and weights_k_group(problem) % 8 == 0:
            tag = f"{n.upper()}{k.upper()}{panel}{n}8{k}"
        else:
            tag = f"{n.upper()}{k}{panel}{n}"
        return {"weights": MemoryDesc(dims, weights.dtype, "".join(batch) + tag)}

    def check(self, problem: GemmProblem, facts: DeviceFacts) -> None:
        require(facts.kind == "cpu", f"the device is of kind {facts.kind!r}, not a CPU")
        require(not problem.uses_f64, "a tensor is f64")
        require("src_reductions" not in problem.views, "src has precomputed reductions")
        for name in ("src", "weights"):
            require(problem.views[name].dtype != DType.s32, f"{name} is s32")
        require(not problem.may_overflow_s32, f"K={problem.k} could overflow s32")


def lanes(facts: DeviceFacts) -> int:
    """Floats in a vector. AVX-512 has twice the lanes of AVX2, and twice the registers."""
    return 16 if facts.vector_width >= 16 else 8


def panel_columns(facts: DeviceFacts) -> int:
    """Columns of the weights that are packed, and read, together."""
    return 4 * lanes(facts)


def is_zen4(facts: DeviceFacts) -> bool:
    """Or a later CPU of AMD's."""
    return {"AuthenticAMD", "avx512_bf16"} <= facts.cpu_features


def lacks(facts: DeviceFacts, feature: str, width: int = 16) -> bool:
    """Whether a CPU has no use of an instruction on vectors of that width."""
    # Intel's CPUs multiply bf16 vectors no faster than f32 ones.
    has_it = is_zen4(facts) if feature == "avx512_bf16" else feature in facts.cpu_features
    return facts.kind == "cpu" and not (has_it and lanes(facts) == width)


def compiles_natively(facts: DeviceFacts) -> bool:
    """Whether kernels become this CPU's machine code by way of LLVM, so that intrinsics work."""
    return facts.platform.startswith(_NATIVE_PLATFORMS)


def weights_k_group(problem: GemmProblem) -> int:
    """The runs of K over which no parameter of the weights changes; 0 for all of K."""
    return math.gcd(*(problem.k_group(n) for n in problem.views if n.startswith("weights_")))


def has_integer_operands(problem: GemmProblem) -> bool:
    """Whether one s32 sum can run over all of K, and be scaled afterwards."""
    is_grouped = problem.k_group("src_scales") or problem.k_group("weights_scales")
    return problem.sums_integers and not is_grouped


def has_nibble_words(problem: GemmProblem, facts: DeviceFacts) -> bool:
    weights, panel = problem.weights, panel_columns(facts)
    k, n = weights.axes[-2:]
    return (
        weights.dtype in _NIBBLE_TYPES
        and _steps_by(k, Block(8, 1), 8 * panel)
        and n.blocks == (Block(panel, 8),)
        and n.padded % panel == k.padded % 8 == 0
        and weights.is_aligned(-2, 8)
        and weights_k_group(problem) % 8 == 0
    )


def has_panel_runs(problem: GemmProblem, facts: DeviceFacts) -> bool:
    """Whether each panel of the weights is one run of memory, as `layouts` makes it."""
    panel, (k, n) = panel_columns(facts), problem.weights.axes[-2:]
    has_rows = problem.weights.is_contiguous(-1, panel) and n.padded % panel == 0
    return has_nibble_words(problem, facts) or (has_rows and k.stride == panel and not k.blocks)


def requested_lines(problem: GemmProblem, facts: DeviceFacts, tile: Tile, packing: int) -> int:
    """REQUESTS in blocked.cl, for a register tile of so many rows and vectors."""
    parts = ceil_div(problem.rows, tile[0]) * 4 // tile[1]
    step_bytes = packing * panel_columns(facts) * problem.weights.dtype.bits // 8
    return ceil_div(step_bytes, 64 * max(parts, 1)) * has_panel_runs(problem, facts)


def _steps_by(axis: Axis, block: Block, stride: int) -> bool:
    return axis.blocks == (block,) and (axis.stride == stride or axis.padded == block.size)


def has_runs(view: View, axis: int, facts: DeviceFacts) -> bool:
    """Whether one load gives a vector of neighbours. Nibbles must start on a whole byte."""
    is_on_bytes = view.dtype.bits > 4 or view.is_aligned(axis, 2)
    return view.is_contiguous(axis, lanes(facts)) and is_on_bytes


@attrs.frozen(kw_only=True)
class Blocking:
    """A kernel's bounds on its tile. Within them, each call gets the tile that suits its shape."""

    height: int
    max_rows: int
    max_columns: int
    depth: int
    facts: DeviceFacts

    def tile(self, problem: GemmProblem) -> Tile:
        m, n, batch = problem.m, problem.n, problem.batch
        if problem.is_ragged:
            m, batch = problem.rows, min(batch, m)
        cores = min(self.facts.compute_units, ceil_div(batch * m * n * problem.k, _FEWEST_PRODUCTS))
        step = self.height, panel_columns(self.facts)
        return _fastest_tile(batch, m, n, cores, step, (self.max_rows, self.max_columns))

    def grid(self, problem: GemmProblem) -> Grid:
        rows, columns = self.tile(problem)
        sheets = problem.row_tiles(rows) if problem.is_ragged else problem.batch
        return (ceil_div(problem.n, columns), problem.row_tiles(rows) // sheets, sheets), (1, 1, 1)

    def launch(self, source: Source[GemmProblem], problem: GemmProblem, entry: str) -> Launch:
        source.value("TILE_M", lambda p: self.tile(p)[0], per_call=True)
        source.value("TILE_N", lambda p: self.tile(p)[1], per_call=True)
        source.define(
            MAX_M=round_up(self.max_rows, self.height),
            MAX_N=self.max_columns,
            DEPTH=self.depth,
            ONE_BLOCK=0 <= problem.k <= self.depth,
            LANES=lanes(self.facts),
            PANEL=panel_columns(self.facts),
            NATIVE_CODE=compiles_natively(self.facts),
            CPU_HAS_AVX2="avx2" in self.facts.cpu_features,
            INTEGER_OPERANDS=has_integer_operands(problem),
            GATED=glu_of(problem.post_ops) is not None,
            NIBBLE_WORDS=has_nibble_words(problem, self.facts),
            SRC_BY_COLUMNS=problem.src.stride(-2) == 1 and problem.src.stride(-1) != 1,
        )
        for name, view in problem.views.items():
            if name.startswith(("src", "weights")):
                source.define(**{f"{name}_has_runs": has_runs(view, -1, self.facts)})
        return source.launch(f"cpu/gemm/{entry.removeprefix('gemm_')}.cl", entry, self.grid)


@functools.lru_cache(maxsize=1024)
def _fastest_tile(batch: int, m: int, n: int, cores: int, step: Tile, largest: Tile) -> Tile:
    """The tile with which the cores, taking one each in a wave, should finish first."""
    fewest_down, fewest_across = ceil_div(m, largest[0]), ceil_div(n, largest[1])
    most_down = max(fewest_down, min(ceil_div(m, _PACKING_ROWS), fewest_down + cores - 1))

    def waves(down: int, across: int) -> int:
        return ceil_div(batch * down * across, cores)

    def equal_parts(down: int, spare_waves: int) -> Tile:
        across = (waves(down, fewest_across) + spare_waves) * cores // (batch * down)
        return round_up(ceil_div(m, down), step[0]), round_up(ceil_div(n, across), step[1])

    def time(tile: Tile) -> float:
        rows, columns = tile
        turns = waves(ceil_div(m, rows), ceil_div(n, columns)) + _LATENESS * (cores > 1)
        return turns * (rows + _PACKING_ROWS) * (columns + _PACKING_COLUMNS)

    downs = range(fewest_down, most_down + 1)
    return min((equal_parts(down, spare) for down in downs for spare in (0, 1)), key=time)
