"""The tensor-core kernel for few tokens."""

from collections.abc import Mapping

from ...._codegen.kernel import Grid, Launch, require
from ...._codegen.problem import BLOCK_FEATURES, RAGGED, GemmProblem
from ...._codegen.source import Source
from ...._codegen.tunable import TunableGemm
from ...._core.device_facts import DeviceFacts
from ...._core.dtypes import DType
from ...._core.extents import RUNTIME
from ...._core.memory_desc import MemoryDesc
from .. import limits, ptx_edits
from . import decode_tiles, packed, tiles
from .decode_tiles import DecodeTile

_FEW_ROWS = 16
_ZERO_POINTS = ("src_zero_points", "weights_zero_points")
_HEAD_START = 1.0
"""The microseconds that wgmma takes longer to start."""


class MmaDecode(TunableGemm[DecodeTile]):
    name = "nvidia:gemm:mma_decode"
    fuses_glu = True
    features = BLOCK_FEATURES | {RAGGED}

    def layouts(self, problem: GemmProblem, facts: DeviceFacts) -> Mapping[str, MemoryDesc]:
        return packed.preferred_layouts(problem) if facts.nvidia_sm else {}

    def check(self, problem: GemmProblem, facts: DeviceFacts) -> None:
        packed.require_tensor_cores(problem, facts)
        src, weights = problem.src, problem.weights
        require(RUNTIME not in (problem.n, problem.k), "N or K is RUNTIME")
        if src.dtype == weights.dtype == DType.f8_e4m3:
            return _check_fp8(problem, facts)
        require(
            src.dtype in packed.HALF_TYPES or packed.has_byte_tokens(problem),
            f"it does not multiply {src.dtype} by these {weights.dtype} weights",
        )
        limits.require_tensor_cores(facts, src.dtype)
        if weights.dtype == src.dtype:
            require(
                weights.is_aligned(-2, 8) and problem.k % 8 == 0,
                f"weights {weights.desc} are not aligned runs of 8 along K",
            )
        else:
            require(packed.wants_packing(problem), f"weights are {weights.dtype}, src {src.dtype}")
            require(packed.is_packed(problem), f"weights are {weights.desc.tag}: ask for 'any'")
        packed.require_fusable_parameters(problem)
        packed.require_decodable(problem)

    def drawback(self, problem: GemmProblem, facts: DeviceFacts) -> str | None:
        if problem.rows <= _FEW_ROWS:
            return None
        if not (decode_tiles.can_share_tokens(problem, facts) and limits.has_wgmma(facts)):
            return f"M={problem.rows} is above {_FEW_ROWS}: it would reread the weights"
        own = decode_tiles.single_wave_time(problem, facts)
        tiled = tiles.ranked(tiles.WGMMA_PACKED, problem, facts, 2)
        if own > min(tiled.values()) + _HEAD_START:
            return f"M={problem.rows} is too many tokens for weights of {problem.k} x {problem.n}"
        return None

    def candidates(self, problem: GemmProblem, facts: DeviceFacts) -> list[DecodeTile]:
        return [*decode_tiles.ranked(problem, facts)]

    def launches(self, problem: GemmProblem, facts: DeviceFacts) -> list[Launch]:
        tile = self.tile(problem, facts)
        dtype = DType.f16 if problem.src.dtype == DType.f8_e4m3 else problem.src.dtype
        table_bytes = decode_tiles.table_bytes(problem, facts, tile)
        source = Source(problem, facts)
        packed.define_decoder(source, problem, tile.units)
        source.define(
            MMA=limits.mma_instruction(facts, "s8" if dtype.is_integer else dtype, dtype),
            SCALES_SRC=not problem.k_group("src_scales"),
            PACKED=packed.wants_packing(problem),
            SUPERS_LAST=packed.supers_last(problem, packed.UNIT * tile.units),
            SCALES_IN_PAIRS=decode_tiles.scales_in_pairs(problem),
            FRAGMENTS=tile.fragments,
            STRIPS=tile.strips,
            SLICES=tile.slices,
            UNITS=tile.units,
            SHARES_TOKENS=tile.shares_tokens,
            PAIR_TABLE=table_bytes > 0,
            SPLITS=tile.splits,
            FOLDS_ZERO=packed.folds_zero(problem),
        )
        packed.declare_quads(source, problem)
        if tile.splits > 1:
            source.split_k_workspace(
                lambda p: tile.groups(p.batch, p.m, p.n) * 8 * tile.fragments * 32 * tile.strips
            )

        def grid(p: GemmProblem) -> Grid:
            groups = tile.groups(p.row_tiles(8 * tile.fragments), 1, p.n)
            return (groups * tile.threads,), (tile.threads,)

        shared = limits.declare_shared(source, facts, tile.slices * tile.slice_bytes + table_bytes)
        edits = (ptx_edits.resident(tile.resident), *shared)
        return [source.launch("gpu/nvidia/gemm/decode.cl", "decode", grid, binary_edits=edits)]


def _check_fp8(problem: GemmProblem, facts: DeviceFacts) -> None:
    require(facts.converts_fp8, f"{facts.name} has no instruction that converts fp8")
    is_aligned = problem.src.is_aligned(-1, 16) and problem.weights.is_aligned(-2, 16)
    require(is_aligned and problem.k % 16 == 0, "its fp8 operands need aligned runs of 16 along K")
    has_zero_points = any(name in problem.views for name in _ZERO_POINTS)
    require(not (has_zero_points or problem.block_features), "its fp8 operands take only scales")
    group = problem.k_common_group
    require(group % 64 == 0, f"groups of {group} along K are not a multiple of 64")
