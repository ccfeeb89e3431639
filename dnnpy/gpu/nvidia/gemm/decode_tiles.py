"""How the decode kernel may divide a problem, and how long each way takes."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ...._codegen.problem import ROW_BUCKETS, GemmProblem
from ...._core.device_facts import DeviceFacts
from ...._core.dtypes import DType
from ...._core.extents import RUNTIME, ceil_div, round_up
from .. import limits
from . import packed, tiles

_WIDEST = 8
_SHORT_STEP = (1.5, 2)
"""How much slower the direct and the shared loop are, when bulky parameters shorten their step."""


class Costs(NamedTuple):
    """In microseconds. A tuple has an entry for one fragment of 8 tokens, for two and so on."""

    shared_strip: tuple[float, ...]
    direct_strip: tuple[float, ...]
    """To multiply a strip over 1024 of K."""
    direct_token: float
    """What each token that is loaded directly adds to that."""
    shared_start: tuple[float, ...]
    direct_start: tuple[float, ...]
    result: float
    """For each result that a thread finishes."""
    join: float
    joined_sum: float
    """For each sum that a thread takes from another split of K."""


# For an H100. `python benchmarks/fit_costs.py decode` fits them again.
COSTS = Costs(
    shared_strip=(0.43, 0.52, 0.66, 0.82),
    direct_strip=(0.40, 0.56),
    direct_token=0.012,
    shared_start=(0.25, 0, 0, 0),
    direct_start=(0, 0.3),
    result=0.1,
    join=0.3,
    joined_sum=0.025,
)


class DecodeTile(NamedTuple):
    """See decode.cl."""

    fragments: int
    strips: int
    slices: int
    units: int
    shares_tokens: int
    splits: int
    resident: int
    """How many work-groups must fit a multiprocessor, which limits their registers."""

    @property
    def threads(self) -> int:
        return 32 * self.strips * self.slices

    @property
    def slice_bytes(self) -> int:
        """SliceMemory in decode_epilogue.h."""
        tokens = 2 * 64 * self.units * self.shares_tokens
        return 8 * self.fragments * max(tokens, 128 * self.strips + 16)

    def groups(self, batch: int, m: int, n: int) -> int:
        return batch * ceil_div(m, 8 * self.fragments) * ceil_div(n, 32 * self.strips) * self.splits


def ranked(problem: GemmProblem, facts: DeviceFacts) -> Mapping[DecodeTile, float]:
    """The tiles with their estimated times, fastest first."""
    times = {}
    for splits in (1, 2, 3, 4, 8):
        for tile in (*_direct(problem, facts, splits), *_shared(problem, facts, splits)):
            if splits == 1 or _can_split(problem, facts, tile):
                times[tile] = estimate(problem, facts, tile, COSTS)
    return dict(sorted(times.items(), key=lambda item: item[1]))


def single_wave_time(problem: GemmProblem, facts: DeviceFacts) -> float:
    """The best time with all work-groups at once. The estimates leave out what more waves cost."""
    times = ranked(problem, facts)
    at_once = (times[tile] for tile in times if _is_one_wave(problem, facts, tile))
    return min(at_once, default=math.inf)


def can_share_tokens(problem: GemmProblem, facts: DeviceFacts) -> bool:
    src = problem.src
    is_strided = src.stride(-1) == 1 and src.stride(-2) is not None
    has_lines = is_strided and src.is_aligned(-1, 8) and problem.k % 8 == 0
    return (
        has_lines
        and facts.nvidia_sm >= limits.AMPERE
        and packed.wants_packing(problem)
        and src.dtype.bits == 16
    )


def scales_in_pairs(problem: GemmProblem) -> bool:
    """See decode_loader.h."""
    has_half_units = problem.k_common_group % packed.UNIT != 0
    is_exact = packed.scales_exactly(problem)
    return has_half_units and is_exact and packed.supers_last(problem, 4 * packed.UNIT)


def table_bytes(problem: GemmProblem, facts: DeviceFacts, tile: DecodeTile) -> int:
    """For decode_table.h, or 0 if there is no codebook or no room."""
    nbytes = round_up(256 * 128, tile.slice_bytes)
    fits = tile.slices * tile.slice_bytes + nbytes <= limits.shared_limit(facts, tile.resident)
    return nbytes if problem.weights.codebook and fits else 0


def _direct(problem: GemmProblem, facts: DeviceFacts, splits: int) -> Iterator[DecodeTile]:
    """One strip each, and as many work-groups on a multiprocessor as make a single wave."""
    fragments = min(2, ceil_div(problem.rows, 8))
    tile = DecodeTile(fragments, 1, 1, _long_step(problem), False, splits, 1)
    load = _load(problem, facts, tile)
    resident = load if load <= 6 else 4
    long = tile._replace(slices=(32 - 8 * fragments) // resident, resident=resident)
    short = long._replace(slices=(40 - 8 * fragments) // resident, units=max(1, tile.units // 2))
    if problem.src.dtype == DType.f8_e4m3:
        short = long  # Its step is fixed.
    elif "weights_super_scales" in problem.views or problem.k_group("src_scales"):
        # A second scale needs the registers of fewer warps.
        long = short = long._replace(units=max(1, short.units >> _has_short_mins(problem)))
    # A lone work-group ends sooner with more warps; several want more loads in flight.
    prefers_short = load == 1 or short.units == long.units or _has_bulky_parameters(problem)
    for tile in (short, long) if prefers_short else (long, short):
        yield _fitted(problem, facts, tile)


def _shared(problem: GemmProblem, facts: DeviceFacts, splits: int) -> Iterator[DecodeTile]:
    """One work-group on each multiprocessor, as narrow as makes a single wave."""
    if not can_share_tokens(problem, facts):
        return
    fragments = ceil_div(problem.rows, 8 * ceil_div(problem.rows, 32))
    # The most warps and the longest step that do not spill.
    warps, units = (24, 16, 12, 12)[fragments - 1], _long_step(problem)
    if _has_bulky_parameters(problem):
        warps, units = 16 if fragments == 1 else 12, units if fragments <= 2 else ceil_div(units, 2)
    if _has_short_mins(problem):
        units = min(units, 2) if fragments == 2 else 1
    elif "weights_mins" in problem.views and scales_in_pairs(problem):
        warps = 12
    tile = DecodeTile(fragments, 1, 1, units, True, splits, 1)
    widths = (tile._replace(strips=strips) for strips in range(1, _WIDEST + 1))
    fitting = (wide for wide in widths if _load(problem, facts, wide) == 1)
    tile = next(fitting, tile._replace(strips=4, resident=max(1, warps // 8)))
    yield _fitted(problem, facts, tile._replace(slices=warps // (tile.strips * tile.resident)))


def _long_step(problem: GemmProblem) -> int:
    """The units that fill 16 registers."""
    return 16 // problem.weights.dtype.bits


def _has_bulky_parameters(problem: GemmProblem) -> bool:
    """Whether a long step's scales and zero points take more than three registers."""
    units = _long_step(problem)
    bits = sum(
        problem.views[name].dtype.bits for name in packed.PARAMETERS if name in problem.views
    )
    return packed.scale_groups(problem, units) * ceil_div(bits, 8) > 3


def _has_short_mins(problem: GemmProblem) -> bool:
    is_short = problem.k_common_group % packed.UNIT != 0 and not scales_in_pairs(problem)
    return is_short and "weights_mins" in problem.views


def _fitted(problem: GemmProblem, facts: DeviceFacts, tile: DecodeTile) -> DecodeTile:
    """With no more slices than have work, and than shared memory holds."""
    busy = ceil_div(problem.k, 32 * tile.units * tile.splits)
    fitting = limits.shared_limit(facts, tile.resident) // tile.slice_bytes
    return tile._replace(slices=max(1, min(tile.slices, busy, fitting)))


def _groups(problem: GemmProblem, tile: DecodeTile) -> int:
    batch, m, _, n = tiles.likely_extents(problem)
    return tile.groups(batch, m, n)


def _load(problem: GemmProblem, facts: DeviceFacts, tile: DecodeTile) -> int:
    """The work-groups of the busiest multiprocessor."""
    return ceil_div(_groups(problem, tile), facts.compute_units)


def _is_one_wave(problem: GemmProblem, facts: DeviceFacts, tile: DecodeTile) -> bool:
    return _load(problem, facts, tile) <= tile.resident


def _can_split(problem: GemmProblem, facts: DeviceFacts, tile: DecodeTile) -> bool:
    """It pays only if, in every call, all parts can run at once."""
    if problem.is_ragged or problem.batch == RUNTIME or problem.rows >= ROW_BUCKETS[-1]:
        return False  # Nothing bounds the size of a call.
    is_long = problem.k >= 256 * tile.splits
    return is_long and _is_one_wave(problem, facts, tile)


def estimate(problem: GemmProblem, facts: DeviceFacts, tile: DecodeTile, costs: Costs) -> float:
    tokens, load = min(problem.rows, 8 * tile.fragments), _load(problem, facts, tile)
    column = tile.fragments - 1
    if tile.shares_tokens:
        # The warps keep in step, so the time is that of the busiest of the four schedulers.
        warps = tile.strips * tile.slices * tile.resident
        start, per_strip = (
            costs.shared_start[column],
            costs.shared_strip[column] * round_up(warps, 4) / warps,
        )
    else:
        start, per_strip = (
            costs.direct_start[column],
            costs.direct_strip[column] + costs.direct_token * tokens,
        )
    if _has_bulky_parameters(problem) and (tile.units == 1 or not tile.shares_tokens):
        per_strip *= _SHORT_STEP[tile.shares_tokens]
    multiplying = load * tile.strips * per_strip * problem.k / 1024 / tile.splits
    results = ceil_div(tokens, tile.slices)
    joining = costs.join + costs.joined_sum * results * (tile.splits - 1) if tile.splits > 1 else 0
    looping = tiles.overlapped(multiplying, tiles.reading_time(problem, facts))
    return start + looping + costs.result * results + joining
