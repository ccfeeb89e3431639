"""The concat that accepts every problem."""

import math
from collections.abc import Hashable, Iterator, Sequence

from ...._codegen.accessors import offset_expression
from ...._codegen.concat_problem import ConcatProblem
from ...._codegen.concat_sources import (
    ConcatProgram,
    SourceRange,
    concat_programs,
    conversion_of,
    unravel,
)
from ...._codegen.kernel import Kernel, Launch
from ...._codegen.view import View
from ...._core.axes import Axis
from ...._core.device_facts import DeviceFacts
from ...._core.memory_desc import with_axes


class ConcatRef(Kernel[ConcatProblem]):
    """Sources of one type and blocking share a program, wherever they lie in dst."""

    name = "generic:concat:ref"

    def launches(self, problem: ConcatProblem, facts: DeviceFacts) -> list[Launch]:
        alike: dict[Hashable, list[str]] = {}
        for name in problem.starts:
            blocks = tuple(axis.blocks for axis in problem.views[name].axes)
            alike.setdefault((conversion_of(problem, name), blocks), []).append(name)
        return [
            _launch(source, problem, problem.views[names[0]], nibble, facts)
            for names in alike.values()
            for nibble in range(2 if problem.dst.dtype.bits == 4 else 1)
            for source in concat_programs(problem, facts, list(_ranges(problem, names)))
        ]


def _ranges(problem: ConcatProblem, names: Sequence[str]) -> Iterator[SourceRange]:
    position = 0
    for name in names:
        view = problem.views[name]
        fields = {f"stride{a}": axis.stride * view.varies(a) for a, axis in enumerate(view.axes)}
        fields["dst_start"] = problem.starts[name]
        yield SourceRange(name, position, position + problem.extent(name), fields)
        position += problem.extent(name)


def _launch(
    source: ConcatProgram, problem: ConcatProblem, sample: View, nibble: int, facts: DeviceFacts
) -> Launch:
    dst, axis = problem.dst, problem.axis
    axes = range(len(dst.extents))
    innermost_first = sorted(
        axes, key=lambda a: min((d.stride for d in dst.axes[a].digits), default=0)
    )
    sizes = dict(
        ("position", "END - START")
        if a == axis
        else (f"i{a}", source.size(f"extent{a}", dst.extents[a]))
        for a in innermost_first
    )
    items = (source.end - source.start) * math.prod(dst.extents) // dst.extents[axis]
    source.launch_value("ITEMS", items)
    source.value("NIBBLE", lambda _: nibble, per_call=True)

    def indices(along_axis: str) -> list[str]:
        return [along_axis if a == axis else f"i{a}" for a in axes]

    # Only the blocks are the same in all sources: any axis may vary in one of them.
    blocking = View.of("", with_axes(sample.desc, [Axis(2, 2, 1, a.blocks) for a in sample.axes]))
    source.define(
        SRC_OFFSET=offset_expression(
            blocking, indices("index"), [f"source.stride{a}" for a in axes]
        ),
        DST_OFFSET=source.offset("dst", indices("source.dst_start + index")),
    )
    source.code(f"#define DECLARE_INDICES(item) {unravel('item', sizes)}")
    return source.fixed_launch("gpu/generic/concat/ref.cl", items, min(128, facts.max_work_group))
