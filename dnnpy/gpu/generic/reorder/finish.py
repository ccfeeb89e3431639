"""The small launches that follow a main kernel: dynamic scales, and zeros in the padding."""

import math

from ...._codegen.epilogue import real_literal
from ...._codegen.kernel import Grid, Launch, flat_grid
from ...._codegen.problem import Problem
from ...._codegen.source import Source
from ...._core.device_facts import DeviceFacts
from ...._core.dtypes import DType, largest
from ...._core.extents import RUNTIME, Dims, ceil_div, product

_FILE = "gpu/generic/reorder/finish.cl"


def dynamic_scales(problem: Problem, quantized: DType, facts: DeviceFacts) -> Launch:
    """Writes `dst`, a grouped view of scales, and any `zero_points`, from the values in `src`."""

    def group(p: Problem, axis: int) -> int:
        return p.dst.run(axis) if len(p.dst.extents) >= -axis else 1

    def grid(p: Problem) -> Grid:
        return flat_grid(p.batch * ceil_div(p.m, group(p, -2)) * ceil_div(p.n, group(p, -1)), facts)

    source = Source(problem, facts, epilogue=False)
    source.value("GROUP_M", lambda p: group(p, -2))
    source.value("GROUP_N", lambda p: group(p, -1))
    limit = largest(quantized)
    source.define(LARGEST=real_literal(limit), LARGEST_EXPONENT=math.floor(math.log2(limit)))
    source.define(ASYMMETRIC="zero_points" in problem.views)
    return source.launch(_FILE, "dynamic_scales", grid)


def zero_padding(problem: Problem, axis: int, nibble: int, facts: DeviceFacts) -> Launch:
    """`dst` is a view of the whole padded tensor, whose extents are the logical ones."""

    def region(p: Problem) -> Dims:
        dims = list(p.dst.desc.dims)
        if dims[axis] != RUNTIME:
            dims[axis] -= p.dst.extents[axis]
        return tuple(dims)

    source = Source(problem, facts, epilogue=False)
    indices = source.indices("item", "region", region, "long")
    indices[axis] += " + " + source.expression("start", lambda p: p.dst.extents[axis])
    source.define(
        PADDING_OFFSET=f"({source.offset('dst', indices)})",
        ITEMS=source.expression("items", lambda p: product(region(p))),
    )
    source.value("NIBBLE", lambda _: nibble, per_call=True)
    return source.launch(_FILE, "zero_padding", lambda p: flat_grid(product(region(p)), facts))
