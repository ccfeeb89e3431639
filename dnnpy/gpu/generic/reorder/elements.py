"""The reorders that accept any source."""

import math

from ...._codegen.kernel import Kernel, Launch, flat_grid, require
from ...._codegen.problem import MAX_INDEX, ReorderProblem
from ...._codegen.source import Source
from ...._core.axes import Axis
from ...._core.device_facts import DeviceFacts
from ...._core.memory_desc import layout_of
from ...._core.tags import block_size

_FILE = "gpu/generic/reorder/elements.cl"


class ReorderRef(Kernel[ReorderProblem]):
    name = "generic:reorder:ref"

    def launches(self, problem: ReorderProblem, facts: DeviceFacts) -> list[Launch]:
        def launch(nibble: int) -> Launch:
            source = Source(problem, facts)
            source.define(COPIES_BITS=problem.copies_bits)
            source.value("NIBBLE", lambda _: nibble, per_call=True)
            return source.launch(
                _FILE, "reorder_ref", lambda p: flat_grid(p.batch * p.m * p.n, facts)
            )

        return [launch(nibble) for nibble in range(2 if problem.dst.dtype.bits == 4 else 1)]


class ReorderGather(Kernel[ReorderProblem]):
    """Fills a dense dst in memory order. This is what packs weights."""

    name = "generic:reorder:gather"
    writes_padding = True

    def check(self, problem: ReorderProblem, facts: DeviceFacts) -> None:
        dst = problem.dst
        require(layout_of(dst.desc).is_dense, f"dst has gaps or RUNTIME values: {dst.desc}")
        if dst.dtype.bits == 4:
            whole_bytes = dst.aligned and layout_of(dst.desc).span % 2 == 0
            require(whole_bytes, "the 4-bit dst may start or end inside a byte")

    def launches(self, problem: ReorderProblem, facts: DeviceFacts) -> list[Launch]:
        axes, places = problem.dst.axes, layout_of(problem.dst.desc).span
        indices = [_index_at_place(axis) for axis in axes]
        outside = [f"{i} >= {a.extent}" for i, a in zip(indices, axes, strict=True) if a.blocks]
        batch_extents = problem.dst.extents[:-2]
        batch = [
            f"{indices[a]} * {math.prod(batch_extents[a + 1 :])}" for a in range(len(axes) - 2)
        ]
        source = Source(problem, facts)
        source.define(COPIES_BITS=problem.copies_bits, PLACES=places)
        source.define(place_t="uint" if places <= MAX_INDEX else "ulong")
        for macro, expression in (
            ("BATCH_AT", " + ".join(batch)),
            ("ROW_AT", ["", "", *indices][-2]),
            ("COLUMN_AT", ["", *indices][-1]),
            ("IS_PADDING", " || ".join(outside)),
        ):
            source.code(f"#define {macro}(place) ({expression or 0})")
        items = places // 2 if problem.dst.dtype.bits == 4 else places
        return [source.launch(_FILE, "reorder_gather", lambda _: flat_grid(items, facts))]


def _index_at_place(axis: Axis) -> str:
    terms = [
        f"(place) / {stride} % {size} * {block_size(axis.digits[position + 1 :])}"
        for position, (size, stride) in enumerate(axis.digits)
    ]
    return f"({' + '.join(terms) or 0})"
