"""The reorder that finds its own scales and zero points."""

from ...._codegen.epilogue import real_literal
from ...._codegen.kernel import Grid, Kernel, Launch, require
from ...._codegen.problem import MAX_INDEX, ReorderProblem
from ...._codegen.source import Source
from ...._core.device_facts import DeviceFacts
from ...._core.dtypes import largest
from ...._core.extents import RUNTIME, ceil_div

_WORK_GROUP = 256
_COLUMNS_PER_LANE, _COLUMNS_PER_CPU_ITEM = 16, 2**14


class ReorderQuantize(Kernel[ReorderProblem]):
    name = "generic:reorder:quantize"
    finds_scales = True

    def check(self, problem: ReorderProblem, facts: DeviceFacts) -> None:
        require(problem.dst_mode == "dynamic", f"dst's scales have mode {problem.dst_mode!r}")
        others = [name for name in problem.views if not name.startswith(("src", "dst"))]
        require(not (others or problem.post_ops), "it takes no post-ops, dropout or rounding")
        require(problem.dst.dtype.bits >= 8, f"{problem.dst.dtype} values share bytes")
        scales = problem.views["dst_scales"]
        if len(scales.extents) > 1:
            require(scales.run(-2) == 1, f"a group spans {scales.run(-2)!r} rows")
        require(_group(problem) <= MAX_INDEX, f"a group has {_group(problem)} columns")

    def launches(self, problem: ReorderProblem, facts: DeviceFacts) -> list[Launch]:
        group, side_by_side = _group(problem), facts.kind != "cpu"
        columns = MAX_INDEX if group == RUNTIME else group
        if side_by_side:
            items = 1 << min(_WORK_GROUP, facts.max_work_group).bit_length() - 1
            lanes = min(items, 1 << (ceil_div(columns, _COLUMNS_PER_LANE) - 1).bit_length())
            groups = items // lanes
        else:
            items, lanes, groups = 1, 1, ceil_div(_COLUMNS_PER_CPU_ITEM, columns)

        def grid(p: ReorderProblem) -> Grid:
            count = p.batch * p.m * ceil_div(p.n, _group(p))
            return (ceil_div(count, groups) * items,), (items,)

        source = Source(problem, facts, epilogue=False)
        source.value("GROUP", _group)
        source.define(
            LANES=lanes,
            GROUPS=groups,
            SIDE_BY_SIDE=side_by_side,
            VECTORS=not problem.views["dst_scales"].varies(-1) or group % 8 == 0,
            ASYMMETRIC="dst_zero_points" in problem.views,
            LARGEST=real_literal(largest(problem.dst.dtype)),
        )
        return [source.launch("gpu/generic/reorder/quantize.cl", "quantize", grid)]


def _group(problem: ReorderProblem) -> int:
    return problem.views["dst_scales"].run(-1)
