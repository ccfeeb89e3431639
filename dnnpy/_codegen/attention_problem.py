"""The plain value that attention kernels are asked about."""

from typing import Self

import attrs

from .._core.extents import RUNTIME, Dims, ceil_div, product
from .problem import MAX_INDEX, Problem
from .view import View

QUERY_BUCKETS = (1, 4, 1024)
"""A RUNTIME count of queries is dispatched once for each; a call takes the first that covers it."""


@attrs.frozen(cache_hash=True, kw_only=True)
class AttentionProblem(Problem):
    """`dst = epilogue(softmax(scores) * value)`. The views keep the caller's axes."""

    kind = "sdpa"

    scale: float
    causal: bool
    top_left: bool
    """Whether query i has position i. Otherwise the last query has the last key's."""
    window: int | None
    softcap: float | None
    queries_hint: int = 1

    @property
    def query(self) -> View:
        return self.views["query"]

    @property
    def key(self) -> View:
        return self.views["key"]

    @property
    def value(self) -> View:
        return self.views["value"]

    @property
    def head_size(self) -> int:
        return self.query.extents[3]

    @property
    def kv_heads(self) -> int:
        return self.key.extents[1]

    @property
    def group(self) -> int:
        """The query heads that share a KV head."""
        return self.query.extents[1] // self.kv_heads

    @property
    def is_ragged(self) -> bool:
        return "query_offsets" in self.views

    @property
    def sequences(self) -> int:
        return self.views.get("block_table", self.key).extents[0]

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        if "block_table" not in self.views:
            return self.key.extents[2]
        pages = self.views["block_table"].extents[1] if self.key.extents[0] else 0
        return product((pages, self.key.extents[2]))

    @property
    def queries(self) -> int:
        """Of one sequence, on average."""
        if not self.is_ragged:
            return self.m
        return RUNTIME if self.sequences == RUNTIME else ceil_div(self.m, self.sequences or 1)

    @property
    def rows(self) -> int:
        """The (query, head) pairs that share keys, for choosing tiles. Any count must work."""
        return self.group * (self.queries_hint if self.queries == RUNTIME else self.queries)

    @property
    def is_huge(self) -> bool:
        counts = (product(self.key.extents[:2]), product((self.m, self.group)), self.capacity)
        return super().is_huge or max(counts) > MAX_INDEX

    def mergeable_axes(self) -> Dims:
        return ()

    def fixed_axes(self, name: str) -> Dims | None:
        if "block_table" in self.views or self.is_ragged:
            return None
        return () if name in ("mask", "lse", "kv_lengths") else (-1, -3)

    def variants(self) -> tuple[Self, ...]:
        if self.queries != RUNTIME:
            return (self,)
        return tuple(attrs.evolve(self, queries_hint=count) for count in QUERY_BUCKETS)

    def variant_for(self, actual: Self) -> Self:
        variant = super().variant_for(actual)
        if self.queries != RUNTIME:
            return variant
        fitting = (count for count in QUERY_BUCKETS if actual.queries <= count)
        return attrs.evolve(variant, queries_hint=next(fitting, QUERY_BUCKETS[-1]))
