"""Lets one launch read many sources, and one program serve many launches.

A kernel numbers the positions that it fills, and each source has a range of them.
`source_at(ARGS, position)` finds the source by a binary search over the launch's arguments.
"""

import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import attrs

from .._core.device_facts import DeviceFacts
from .._core.dtypes import DType
from .._core.extents import ceil_div, round_up
from .._core.memory_desc import MemoryDesc, layout_of
from .concat_problem import ConcatProblem
from .kernel import Launch
from .problem import MAX_INDEX
from .sharing import generalized
from .source import Source
from .view import View

_MAX_SLOTS = 64
"""More sources in one program would save few launches, and cost compile time."""
_RESERVED_PARAMETER_BYTES = 128
"""For dst and the values that a launch has once."""


class SourceRange(NamedTuple):
    """The source `name` fills the positions from `start` up to `end`."""

    name: str
    start: int
    end: int
    fields: Mapping[str, int]
    """Further members of the kernel's `Source` struct, such as strides."""


def conversion_of(problem: ConcatProblem, name: str) -> Hashable:
    """Sources can share a program only if this is equal."""
    scale = problem.views.get(f"{name}_scales")
    return problem.views[name].dtype, scale and scale.dtype


def concat_programs(
    problem: ConcatProblem, facts: DeviceFacts, ranges: Sequence[SourceRange]
) -> Iterator["ConcatProgram"]:
    """One program for each launch. The sources must follow each other and convert alike."""
    first = ranges[0]
    varying = [f for f, value in first.fields.items() if any(p.fields[f] != value for p in ranges)]
    if is_general := generalized(problem) is not None:
        varying = [*first.fields]
    buffers = 1 + (f"{first.name}_scales" in problem.views)
    slot_bytes = 8 * (2 * buffers + 1 + len(varying))
    budget = facts.max_parameter_bytes - _RESERVED_PARAMETER_BYTES
    launch_count = ceil_div(len(ranges), min(_MAX_SLOTS, budget // slot_bytes))
    slots = ceil_div(len(ranges), launch_count)
    for index in range(0, len(ranges), slots):
        batch = list(ranges[index : index + slots])
        end = batch[-1].end
        # Spare slots take sources that are done, with no positions, so the program stays the same.
        batch += (p._replace(start=end, end=end) for p in ranges[: slots - len(batch)])
        is_shared = is_general or launch_count > 1
        yield ConcatProgram(problem, facts, batch, varying if is_shared else None)


class ConcatProgram(Source[ConcatProblem]):
    """Defines `Source`, `source_at`, and the launch's positions: from START up to END.

    `per_launch` names the fields that are passed with each launch, as the positions then are.
    With None the program has one launch, and all is compiled in.
    """

    def __init__(
        self,
        problem: ConcatProblem,
        facts: DeviceFacts,
        ranges: Sequence[SourceRange],
        per_launch: Sequence[str] | None,
    ) -> None:
        self._is_shared = per_launch is not None
        self._arguments = {problem.dst.argument: problem.dst.argument}
        views = {"dst": problem.dst}
        for slot, each in enumerate(ranges):
            for suffix in ("", "_scales"):
                if view := problem.views.get(each.name + suffix):
                    name = f"slot_{slot}{suffix}"
                    views[name] = _slot_view(name, view.dtype, view.takes_number)
                    self._arguments[name] = view.argument
        super().__init__(problem.with_views(views), facts)

        self.start, self.end = ranges[0].start, ranges[-1].end
        is_small = all(layout_of(view.desc).span <= MAX_INDEX for view in _tensors(problem, ranges))
        self.define(
            COPIES_BITS=problem.copies_bits(ranges[0].name),
            offset_t="int" if is_small else "long",
            uoffset_t="uint" if is_small else "ulong",
        )
        self.launch_value("START", self.start)
        self.launch_value("END", self.end)
        self._declare_ranges(ranges, per_launch or (), "slot_0_scales" in views)

    def launch_value(self, name: str, value: int) -> None:
        """Defines `name` as an `offset_t` that may differ between the launches of a program."""
        self.define(**{name: f"((offset_t){self._number(name.lower(), value, self._is_shared)})"})

    def fixed_launch(self, path: str, items: int, group: int) -> Launch:
        """The launch of the kernel that is named after its file, on the real arguments."""
        grid = (round_up(items, group),), (group,)
        launch = self.launch(path, f"concat_{PurePosixPath(path).stem}", lambda _: grid)
        buffers = {self._arguments[slot]: bits for slot, bits in launch.buffers.items()}
        return attrs.evolve(launch, buffers=buffers)

    def _number(self, field: str, value: int, per_launch: bool) -> str:
        return self.expression(field, lambda _: value, per_call=per_launch)

    def _declare_ranges(
        self, ranges: Sequence[SourceRange], per_launch: Sequence[str], is_scaled: bool
    ) -> None:
        ends = [self._number(f"end{i}", p.end, self._is_shared) for i, p in enumerate(ranges)]
        starts = ["START", *ends]

        def search(low: int, high: int) -> str:
            if high - low > 1:
                middle = (low + high) // 2
                below, above = search(low, middle), search(middle, high)
                return (
                    f"if (position < (offset_t){starts[middle]}) {{\n{below}}} else {{\n{above}}}\n"
                )
            slot = f"slot_{low}"
            scale = f"{slot}_scales_load(0, 0, 0)" if is_scaled else "1"
            members = [f"{slot}_buffer", f"first{low}", scale, starts[low], ends[low]]
            for field, value in ranges[low].fields.items():
                members.append(self._number(f"{slot}_{field}", value, field in per_launch))
            assignments = (f"source.{n} = {m};" for n, m in zip(names, members, strict=True))
            return " ".join(assignments) + "\n"

        names = ["buffer", "first", "scale", "start", "end", *ranges[0].fields]
        # Read inside the branches, these would be chosen by address, from a copy on the stack.
        firsts = ", ".join(f"first{slot} = slot_{slot}_first" for slot in range(len(ranges)))
        self.code(
            "typedef struct { global const uchar* buffer; long first; real scale; "
            f"offset_t {', '.join(names[3:])}; }} Source;\n"
            "INLINE Source source_at(PARAMS, offset_t position) {\n"
            f"const long {firsts};\nSource source;\n{search(0, len(ranges))}return source;\n}}"
        )


def unravel(flat: str, sizes: Mapping[str, int | str]) -> str:
    """C that declares an index for each of `sizes`, innermost first, from the index `flat`."""
    statements = [f"uoffset_t rest = {flat};"]
    for count, (name, size) in enumerate(sizes.items(), 1):
        if count == len(sizes):
            statements.append(f"const offset_t {name} = rest;")
        else:
            statements.append(f"const offset_t {name} = rest % (uoffset_t)({size});")
            statements.append(f"rest /= (uoffset_t)({size});")
    return " ".join(statements)


def _tensors(problem: ConcatProblem, ranges: Sequence[SourceRange]) -> Iterator[View]:
    yield problem.dst
    yield from (problem.views[each.name] for each in ranges)


@functools.lru_cache(maxsize=1024)
def _slot_view(name: str, dtype: DType, takes_number: bool) -> View:
    return View.of(name, MemoryDesc((), dtype), takes_number=takes_number)
