"""The write into a KV cache, with the rotary embedding on the way."""

from typing import ClassVar

import attrs

from ...._codegen.epilogue import real_literal
from ...._codegen.kernel import Grid, Kernel, Launch, flat_grid, require
from ...._codegen.problem import MAX_INDEX, Problem
from ...._codegen.source import Source
from ...._codegen.view import View
from ...._core.device_facts import DeviceFacts
from ...._core.dtypes import largest
from ...._core.extents import Dims, product


@attrs.frozen(cache_hash=True, kw_only=True)
class CacheWriteProblem(Problem):
    """The views keep the caller's names and axes."""

    kind = "cache_write"
    interleaved: bool

    @property
    def dst(self) -> View:
        """The new keys give the extents of the work, which the caches do not."""
        return self.views["key"]

    @property
    def pairs(self) -> int:
        return self.views["cos"].extents[1] if "cos" in self.views else 0

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        slots, table = self.views["key_cache"].extents[2], self.views.get("block_table")
        return product((table.extents[1], slots)) if table else slots

    @property
    def is_huge(self) -> bool:
        batches = (product(view.extents[:-2]) for view in self.views.values())
        return super().is_huge or max(self.capacity, *batches) > MAX_INDEX

    def mergeable_axes(self) -> Dims:
        return ()


class _CacheWrite(Kernel[CacheWriteProblem]):
    width: ClassVar[int]

    def check(self, problem: CacheWriteProblem, facts: DeviceFacts) -> None:
        for size in (problem.n, problem.views["value"].extents[3], problem.pairs):
            reason = f"a head size or the tables' width, {size}, is not a multiple of {self.width}"
            require(size % self.width == 0, reason)

    def launches(self, problem: CacheWriteProblem, facts: DeviceFacts) -> list[Launch]:
        views = problem.views
        heads = views["query"].extents[1] if "query" in views else 0
        _, kv_heads, _, value_size = views["value"].extents
        columns = (heads + kv_heads) * (problem.n - problem.pairs) + kv_heads * value_size
        tasks = columns // self.width

        source = Source(problem, facts, epilogue=False)
        source.define(WIDTH=self.width, TASKS=tasks, HEADS=heads, KV_HEADS=kv_heads)
        source.define(VALUE_SIZE=value_size, PAIRS=problem.pairs, INTERLEAVED=problem.interleaved)
        source.value("TOKEN_BATCH", lambda p: p.dst.extents[0])
        source.value("SEQUENCES", lambda p: p.views["kv_lengths"].extents[0], per_call=True)
        source.value("CAPACITY", lambda p: p.capacity, per_call=True)
        source.value("PAGES", lambda p: p.views["key_cache"].extents[0], per_call=True)
        source.value("PAGE_SIZE", lambda p: p.views["key_cache"].extents[2] or 1)
        if "cos" in views:
            source.value("POSITIONS", lambda p: p.views["cos"].extents[0], per_call=True)
        for name in ("key", "value"):
            scales, dtype = views.get(f"{name}_scales"), views[f"{name}_cache"].dtype
            how = "NO" if scales is None else "FOUND" if scales.written else "GIVEN"
            constants = {
                "SCALE": f"{how}_SCALE",
                "FINDS_SCALES": str(int(how == "FOUND")),
                "LARGEST": real_literal(largest(dtype)),
                "IS_FP8": str(int(dtype.bits == 8 and not dtype.is_integer)),
            }
            source.define(**{f"{name}_{suffix}": text for suffix, text in constants.items()})

        def grid(p: CacheWriteProblem) -> Grid:
            return flat_grid(p.dst.extents[0] * p.m * tasks, facts)

        return [source.launch("gpu/generic/elementwise/cache_write.cl", "cache_write", grid)]


class CacheWriteVector(_CacheWrite):
    name = "generic:cache_write:vector"
    width = 8


class CacheWriteRef(_CacheWrite):
    name = "generic:cache_write:ref"
    width = 1


CACHE_WRITE = (CacheWriteVector(), CacheWriteRef())
