"""The launch that finishes a Glu, after a gemm kernel that does not."""

from ...._codegen.kernel import Launch
from ...._codegen.problem import Problem
from ...._codegen.source import Source
from ...._core.device_facts import DeviceFacts
from .elementwise import chunk_grid, chunks_per_item


def finish_glu(problem: Problem, facts: DeviceFacts) -> Launch:
    """`src` is the product, and the other views are those of the epilogue."""
    source = Source(problem, facts)
    source.define(SPAN=chunks_per_item(facts))
    path = "gpu/generic/elementwise/glu.cl"
    return source.launch(path, "glu", lambda p: chunk_grid(p, p.n, facts))
