"""The gemm on Intel's matrix engines, for each width and kind of load that they come with."""

from collections.abc import Mapping

from ...._codegen.kernel import Grid, Launch, flat_grid, require
from ...._codegen.problem import RAGGED, GemmProblem
from ...._codegen.source import Source
from ...._codegen.tunable import TunableGemm
from ...._core.device_facts import DeviceFacts
from ...._core.dtypes import DType
from ...._core.extents import RUNTIME, ceil_div, round_up
from ...._core.memory_desc import MemoryDesc
from ..xmx import XmxKernel, holds_exactly
from . import xmx_operands as operands
from .tile import Scaling
from .xmx_operands import PADDED_K, Load
from .xmx_tiles import Tile, tiles

_ROWS_THAT_REPAY_A_COPY = 9


class _GemmXmx(XmxKernel[GemmProblem], TunableGemm[Tile]):
    fuses_glu = True
    features = frozenset((RAGGED,))

    def layouts(self, problem: GemmProblem, facts: DeviceFacts) -> Mapping[str, MemoryDesc]:
        weights = problem.weights
        fits = holds_exactly(operands.operand_types(problem)[1], weights.dtype)
        if RUNTIME in weights.desc.dims or not fits:
            return {}
        return {"weights": operands.packed_weights(problem, self.lanes)}

    def check(self, problem: GemmProblem, facts: DeviceFacts) -> None:
        self.require_device(facts)
        operands.check_operands(problem)
        require(self.candidates(problem, facts), "no tile fits a work-group and its local memory")

    def drawback(self, problem: GemmProblem, facts: DeviceFacts) -> str | None:
        is_copied = self._loads(problem, self.tile(problem, facts))["weights"] == Load.COPIED
        if is_copied and problem.rows < _ROWS_THAT_REPAY_A_COPY:
            return f"each call would pack weights {problem.weights.desc} anew; ask for 'any'"
        return None

    def candidates(self, problem: GemmProblem, facts: DeviceFacts) -> list[Tile]:
        return tiles(problem, facts, self.lanes)

    def launches(self, problem: GemmProblem, facts: DeviceFacts) -> list[Launch]:
        tile = self.tile(problem, facts)
        loads = self._loads(problem, tile)
        copied = [name for name, load in loads.items() if load == Load.COPIED]
        source = Source(problem, facts)
        self._define_operands(source, problem, facts, tile, tile.large_grf)
        for name in copied:
            self._book_copy(source, problem, tile, name)
        # The copy of src is cut into fragments from row 0, wherever the groups start.
        alignment = tile.fragment_rows if "src" in copied else 1
        source.define(RAGGED=problem.is_ragged, ROW_ALIGNMENT=alignment)
        source.define(
            **{mode.name: mode.value for mode in (*Load, *Scaling)},
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            STEP=tile.step,
            SUBGROUPS_M=tile.subgroups_m,
            SUBGROUPS_N=tile.subgroups_n,
            SPLITS=tile.splits,
            USES_2D=self.uses_2d,
            SRC_LOAD=loads["src"].name,
            WEIGHTS_LOAD=loads["weights"].name,
            K_GROUP=problem.k_common_group,
            SCALING=operands.weights_scaling(problem).name,
            SRC_SCALE_GROUPS=bool(problem.k_group("src_scales")),
            DECODES=operands.decodes_weights(problem),
            FOLDS_ZERO_POINTS=operands.folds_zero_points(problem),
            SUBTRACTS_EXACTLY=operands.subtracts_exactly(problem),
            SUMS_ROWS=operands.sums_rows(problem),
        )
        if loads["src"] == Load.K_RUNS_2D:
            source.define(SRC_PITCH=operands.pitch_of(problem.src, -1))
        if axis := {Load.K_RUNS_2D: -2, Load.N_RUNS_2D: -1}.get(loads["weights"]):
            source.define(WEIGHTS_PITCH=operands.pitch_of(problem.weights, axis))
        size = tile.subgroups * self.lanes

        def grid(p: GemmProblem) -> Grid:
            sheets = 1 if p.is_ragged else p.batch
            down = p.row_tiles(tile.rows * tile.subgroups_m, alignment) // sheets
            across = ceil_div(p.n, tile.columns * tile.subgroups_n)
            return (down * across * size, sheets), (size, 1)

        return [
            *(self._copy(problem, facts, tile, name) for name in copied),
            source.launch("gpu/intel/gemm/xmx.cl", "gemm_xmx", grid),
        ]

    def _loads(self, problem: GemmProblem, tile: Tile) -> dict[str, Load]:
        return {
            "src": operands.src_load(problem, tile.step, self.uses_2d),
            "weights": operands.weights_load(problem, tile.step, self.lanes, self.uses_2d),
        }

    def _define_operands(
        self,
        source: Source[GemmProblem],
        problem: GemmProblem,
        facts: DeviceFacts,
        tile: Tile,
        large_grf: bool,
    ) -> None:
        types = operands.operand_types(problem)
        self.define_fragments(source, facts, types, rows=tile.fragment_rows, large_grf=large_grf)
        source.value("PADDED_K", lambda p: round_up(p.k, PADDED_K))

    def _book_copy(
        self, source: Source[GemmProblem], problem: GemmProblem, tile: Tile, name: str
    ) -> None:
        source.scratch(f"{name}_copy", DType.s32, lambda p: self._words(problem, p, tile, name))
        source.define(**{f"{name}_IS_BATCHED": _is_batched(problem, name)})

    def _words(self, compiled: GemmProblem, call: GemmProblem, tile: Tile, name: str) -> int:
        """The size of an operand's packed copy."""
        if name == "src":
            lines, dtype = round_up(call.m, tile.fragment_rows), operands.operand_types(call)[0]
        else:
            lines, dtype = round_up(call.n, self.lanes), call.weights.dtype
        batch = call.batch if _is_batched(compiled, name) else 1
        return batch * lines * round_up(call.k, PADDED_K) * dtype.bits // 32

    def _copy(self, problem: GemmProblem, facts: DeviceFacts, tile: Tile, name: str) -> Launch:
        source = Source(problem, facts, [name], epilogue=False)
        self._define_operands(source, problem, facts, tile, large_grf=False)
        self._book_copy(source, problem, tile, name)
        per_item = operands.operand_types(problem)[0].bits // 4 if name == "src" else 1

        def items(p: GemmProblem) -> int:
            return self._words(problem, p, tile, name) // per_item

        source.define(ITEMS=source.expression("items", items, per_call=True))
        return source.launch(
            "gpu/intel/gemm/xmx_pack.cl", f"pack_{name}", lambda p: flat_grid(items(p), facts)
        )


class GemmXmx8(_GemmXmx):
    name = "intel:gemm:xmx8"
    lanes = 8


class GemmXmx16(_GemmXmx):
    name = "intel:gemm:xmx16"
    lanes = 16


class GemmXmx16Block2d(GemmXmx16):
    name = "intel:gemm:xmx16_2d"
    uses_2d = True


def _is_batched(problem: GemmProblem, name: str) -> bool:
    view = problem.views[name]
    return any(view.varies(axis) for axis in range(len(view.extents) - 2))
