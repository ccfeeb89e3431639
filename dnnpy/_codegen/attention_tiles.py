"""What attention kernels share: the constants of include/attention/, and the split of the keys."""

import attrs

from .._core.device_facts import DeviceFacts
from .._core.dtypes import DType
from .._core.extents import ceil_div, round_up
from . import accessors
from .attention_problem import AttentionProblem
from .epilogue import real_literal
from .kernel import Grid, Launch, require
from .problem import MAX_INDEX
from .source import Source
from .view import View

_MAX_HEAD_SIZE = 512
_COMBINE_GROUP = 256
_MAX_WAVES = 8
"""Bounds the scratchpad, and the work-groups that start only to find no keys."""


def check_tileable(problem: AttentionProblem, facts: DeviceFacts) -> None:
    """What every kernel but the reference needs."""
    require(not problem.uses_f64, "a tensor is f64")
    size, limit = max(problem.head_size, problem.n), facts.max_work_group
    require(size <= _MAX_HEAD_SIZE, f"the head size, {size}, is over {_MAX_HEAD_SIZE}")
    require(
        limit >= _COMBINE_GROUP, f"it needs work-groups of {_COMBINE_GROUP}; the limit is {limit}"
    )


@attrs.frozen(kw_only=True)
class Tiling:
    """A work-group of `threads` takes `rows` rows, and walks their keys `keys` at a time."""

    rows: int
    keys: int
    threads: int
    resident: int = 0
    """The work-groups that fill the device. With fewer tiles than that, the keys are split."""
    min_split_keys: int = 64
    max_split_keys: int = MAX_INDEX
    """A longer sequence is split even in a full device, so that it does not finish alone."""
    last_split_combines: bool = False
    """Whether the kernel calls `end_split`, in place of a second launch."""

    def tiles(self, problem: AttentionProblem) -> int:
        """A ragged batch gets a spare tile for each sequence; see tiles.h."""
        rows, sequences = problem.m * problem.group, problem.sequences
        if problem.is_ragged:
            return problem.kv_heads * (rows // self.rows + sequences) if sequences else 0
        return problem.kv_heads * sequences * ceil_div(rows, self.rows)

    def splits(self, problem: AttentionProblem) -> int:
        """The most that a tile can have."""
        longest = ceil_div(self._most_keys(problem), self.max_split_keys)
        return max(
            self._splits_to_fill(problem, 1),
            min(longest, self._splits_to_fill(problem, _MAX_WAVES)),
        )

    def source(self, problem: AttentionProblem, facts: DeviceFacts) -> Source[AttentionProblem]:
        source = Source(problem, facts)
        source.define(
            KV_HEADS=problem.kv_heads,
            GROUP=problem.group,
            HEAD_SIZE=problem.head_size,
            VALUE_SIZE=problem.n,
            SCALE=real_literal(problem.scale),
            CAUSAL=problem.causal,
            TOP_LEFT=problem.top_left,
            TILE_ROWS=self.rows,
            TILE_KEYS=self.keys,
            THREADS=self.threads,
            MIN_SPLIT_KEYS=self.min_split_keys,
            MAX_SPLIT_KEYS=self.max_split_keys,
            IS_GPU=facts.kind == "gpu",
            # It keeps arrays in a GPU's registers, and would only slow a CPU's compiler.
            UNROLL='_Pragma("unroll")' if facts.kind == "gpu" else "",
        )
        if problem.window and (problem.window <= MAX_INDEX or problem.is_huge):
            source.define(WINDOW=problem.window)
        if problem.softcap:
            source.define(SOFTCAP=real_literal(problem.softcap))
        source.value("SEQUENCES", lambda p: p.sequences, per_call=True)
        source.value("CAPACITY", lambda p: p.capacity, per_call=True)
        source.value("TILES", self.tiles, per_call=True)
        source.value("SPLITS", self.splits, per_call=True)
        source.value("SPLITS_TO_FILL", lambda p: self._splits_to_fill(p, 1), per_call=True)
        if "block_table" in problem.views:
            source.value("PAGES", lambda p: p.key.extents[0], per_call=True)
            source.value("PAGE_SIZE", lambda p: p.key.extents[2] or 1)
        _declare_accessors(source, problem)
        if self.resident:
            source.value("USED_ROWS", self._used_rows, per_call=True)
            source.define(COMBINE_PARTS=_combine_parts(problem, facts))
            source.define(LAST_SPLIT_COMBINES=self.last_split_combines)
            if self.last_split_combines:
                source.split_k_workspace(lambda p: self.tiles(p) * (self.splits(p) > 1))
            columns = round_up(problem.n, 8)
            source.scratch("partial_dst", DType.f32, lambda p: self._partial_rows(p) * columns)
            source.scratch("partial_softmax", DType.f32, lambda p: self._partial_rows(p) * 2)
        return source

    def launches(
        self,
        source: Source[AttentionProblem],
        problem: AttentionProblem,
        facts: DeviceFacts,
        path: str,
        binary_edits: tuple[tuple[bytes, bytes], ...] = (),
    ) -> list[Launch]:
        """The file's `attention` kernel and, in the same program, the one that joins its splits."""
        threads = _combine_parts(problem, facts) * ceil_div(problem.n, 8)

        def grid(p: AttentionProblem) -> Grid:
            return (self.tiles(p) * self.splits(p) * self.threads,), (self.threads,)

        def combine_grid(p: AttentionProblem) -> Grid:
            return (self._partial_rows(p) // self.splits(p) * threads,), (threads,)

        first = source.launch(path, "attention", grid, binary_edits=binary_edits)
        if self.last_split_combines:
            return [first]
        return [first, source.launch(path, "combine", combine_grid, binary_edits=binary_edits)]

    def _most_keys(self, problem: AttentionProblem) -> int:
        if problem.window and problem.causal:
            return min(problem.capacity, problem.window + self.rows)
        return problem.capacity

    def _splits_to_fill(self, problem: AttentionProblem, waves: int) -> int:
        per_head = ceil_div(problem.queries * problem.group, self.rows)
        fitting = waves * self.resident // max(1, problem.sequences * problem.kv_heads * per_head)
        return max(1, min(fitting, self._most_keys(problem) // self.min_split_keys))

    def _used_rows(self, problem: AttentionProblem) -> int:
        return min(self.rows, problem.m * problem.group)

    def _partial_rows(self, problem: AttentionProblem) -> int:
        splits = self.splits(problem)
        return self.tiles(problem) * splits * self._used_rows(problem) if splits > 1 else 0


def _combine_parts(problem: AttentionProblem, facts: DeviceFacts) -> int:
    return 1 if facts.kind == "cpu" else min(16, _COMBINE_GROUP // ceil_div(problem.n, 8))


def _declare_accessors(source: Source[AttentionProblem], problem: AttentionProblem) -> None:
    """`X_at(b, h, i, j)` is an offset by all four indices, with no flat batch to take apart."""
    for name in ("key", "value", "mask", "sinks", "lse"):
        if view := problem.views.get(name):
            rank = len(view.extents)
            offset = source.offset(name, list("h" if rank == 1 else "bhij"[:rank]))
            source.code(f"#define {name}_at(b, h, i, j) ({offset})")
    for name in ("query", "key", "value"):
        source.code(_word_macros(name, problem.views[name]))
        for suffix, neutral in (("scales", 1), ("zero_points", 0)):
            if f"{name}_{suffix}" not in problem.views:
                source.code(accessors.absent_macros(f"{name}_{suffix}", neutral))


def _word_macros(name: str, view: View) -> str:
    """`X_get8` and `X_decode8` on words, as each narrower element would take a register."""
    bits = view.dtype.bits
    words = f"uint{max(8, bits) // 4}"
    get = f"as_{words}({name}_get8(b, i, j))"
    if bits >= 8 and view.is_aligned(3, 8):
        get = f"*(global const {name}_words*)({name}_ptr + {name}_offset(b, i, j))"
    vector = f"{accessors.storage_type(view.dtype)}8"
    stored = f"as_{vector}(words)"
    if bits in (8, 16):  # By shifts: a compiler would fold a cast into the load, and narrow it.
        places = [divmod(lane * bits, 32) for lane in range(8)]
        elements = ", ".join(f"(words).s{word} >> {shift}" for word, shift in places)
        stored = f"convert_{vector}((uint8)({elements}))"
    return (
        f"typedef {words} {name}_words __attribute__((aligned({min(max(8, bits), 16)})));\n"
        f"#define {name}_get_words(b, i, j) ({get})\n"
        f"#define {name}_decode_words(words) {name}_decode8({stored})"
    )
