"""What the two tiled tensor-core kernels share: tile order, split K and stage sizes."""

from collections.abc import Callable

from ..._dtypes import DType
from ..._extents import RUNTIME
from ..problem import GemmProblem
from ..source import Source
from . import packed
from .operands import Operands, declare_operands
from .tiles import Schedule, Tile

_FEW_ROWS = 8


def tiled_drawback(problem: GemmProblem, operands: Operands) -> str | None:
    if problem.rows <= _FEW_ROWS:
        return f"M={problem.rows} would leave its tiles nearly empty"
    if problem.n != RUNTIME and problem.n < _FEW_ROWS:
        return f"N={problem.n} would leave its tiles nearly empty"
    return None


def declare_tiles(
    source: Source[GemmProblem], problem: GemmProblem, operands: Operands, tile: Tile, resident: int
) -> Callable[[GemmProblem], int]:
    """Returns how many pieces of work a call has. `resident` work-groups can run at once."""

    def schedule(p: GemmProblem) -> Schedule:
        return tile.schedule(p.batch, p.m, p.n, p.k * operands.element_bytes, resident)

    declare_operands(source, problem, operands)
    tile_k = tile.k_bytes // operands.element_bytes
    source.define(TILE_M=tile.m, TILE_N=tile.n, TILE_K=tile_k, EXPERIMENT=tile.experiment)
    if operands.is_packed:
        source.define(PIECE=packed.units_per_piece(problem, tile_k // packed.UNIT))
    source.value("WHOLE_TILES", lambda p: schedule(p).whole_tiles, per_call=True)
    source.value("SPLITS", lambda p: schedule(p).splits, per_call=True)
    source.scratch("partial", DType.f32, lambda p: schedule(p).split_pieces * tile.m * tile.n)
    source.tickets()
    return lambda p: schedule(p).whole_tiles + schedule(p).split_pieces


def stage_bytes(problem: GemmProblem, operands: Operands, tile: Tile) -> int:
    """The shared memory of one stage of the pipeline."""
    if not operands.is_packed:
        return (tile.m + tile.n) * tile.k_bytes
    k = tile.k_bytes // 2
    pieces = k // packed.UNIT // packed.units_per_piece(problem, k // packed.UNIT)
    return tile.m * tile.k_bytes + tile.n * (k * problem.weights.dtype.bits // 8 + 8 * pieces)
