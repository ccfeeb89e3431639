"""What the two tiled tensor-core kernels share: tile order, split K and stage sizes."""

from collections.abc import Callable

from ..._dtypes import DType
from ..._extents import RUNTIME
from ..problem import GemmProblem
from ..source import Source
from . import packed
from .operands import Operands, declare_operands
from .tiles import Tile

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

    def tile_count(p: GemmProblem) -> int:
        return tile.count(p.batch, p.m, p.n)

    def splits(p: GemmProblem) -> int:
        return tile.splits(tile_count(p), p.k * operands.element_bytes, resident)

    def partial_sums(p: GemmProblem) -> int:
        return tile_count(p) * splits(p) * tile.m * tile.n if splits(p) > 1 else 0

    declare_operands(source, problem, operands)
    tile_k = tile.k_bytes // operands.element_bytes
    source.define(
        TILE_M=tile.m,
        TILE_N=tile.n,
        TILE_K=tile_k,
        CLUSTER=tile.cluster,
        MAY_SPLIT=tile.max_splits > 1,
    )
    if operands.is_packed:
        source.define(PIECE=packed.units_per_piece(problem, tile_k // packed.UNIT))
    if tile.max_splits > 1:
        source.value("SPLITS", splits, per_call=True)
        source.scratch("partial", DType.f32, partial_sums)
        source.tickets()
    else:
        source.define(SPLITS=1)
    return lambda p: tile_count(p) * splits(p)


def stage_bytes(problem: GemmProblem, operands: Operands, tile: Tile) -> int:
    """The shared memory of one stage of the pipeline."""
    if not operands.is_packed:
        return (tile.m + tile.n) * tile.k_bytes
    k = tile.k_bytes // 2
    pieces = k // packed.UNIT // packed.units_per_piece(problem, k // packed.UNIT)
    return tile.m * tile.k_bytes + tile.n * (k * problem.weights.dtype.bits // 8 + 8 * pieces)
