"""Copies in chunks of 8 columns, for tensors whose sizes are known only at the call."""

from collections.abc import Callable

from ...._codegen.kernel import Kernel, Launch, require
from ...._codegen.problem import Problem, ReorderProblem
from ...._codegen.source import Source
from ...._core.device_facts import DeviceFacts
from ...._core.memory_desc import layout_of
from ..elementwise.elementwise import chunk_grid, chunks_per_item


class ReorderChunks(Kernel[ReorderProblem]):
    name = "generic:reorder:chunks"

    def check(self, problem: ReorderProblem, facts: DeviceFacts) -> None:
        dst = problem.dst
        require(dst.dtype.bits >= 8, f"dst is {dst.dtype}, whose elements share bytes")

    def drawback(self, problem: ReorderProblem, facts: DeviceFacts) -> str | None:
        if layout_of(problem.dst.desc).is_blocked and layout_of(problem.dst.desc).is_dense:
            return "it would not write a blocked dst in order"
        return None

    def launches(self, problem: ReorderProblem, facts: DeviceFacts) -> list[Launch]:
        return [chunks_launch(problem, facts)]


def chunks_launch(
    problem: ReorderProblem,
    facts: DeviceFacts,
    axis: int = -1,
    start: Callable[[Problem], int] | None = None,
) -> Launch:
    """src goes into dst from `start` along `axis`. dst's view has src's extents."""
    source = Source(problem, facts)
    source.value("START", start or (lambda _: 0), per_call=start is not None)
    batch = source.batch_indices("dst")
    indices = [*batch, "i", "j"][len(batch) + 2 - len(problem.dst.extents) :]
    if indices:
        indices[axis] = f"(({indices[axis]}) + START)"
    source.code(f"#define DST_AT(b, i, j) ({source.offset('dst', indices)})")
    has_runs = bool(indices) and problem.dst.stride(-1) == 1
    source.define(COPIES_BITS=problem.copies_bits, SPAN=chunks_per_item(facts), HAS_RUNS=has_runs)
    return source.launch(
        "gpu/generic/reorder/chunks.cl", "reorder_chunks", lambda p: chunk_grid(p, p.n, facts)
    )
