"""The launches of one kernel on one problem, with those that finish its work.

A kernel computes each element on its own. That is not enough for a 4-bit dst, whose elements share
bytes, or for dynamic scales, which depend on a whole group. There the kernel writes f32 into the
scratchpad, and further launches quantize it. So it is with a Glu, unless the kernel fuses it.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from ..._codegen.kernel import Kernel, Launch, P, Refusal, require
from ..._codegen.problem import Problem, ReorderProblem
from ..._codegen.view import TEMPORARY_PREFIX, View
from ..._core.axes import Axis
from ..._core.device_facts import DeviceFacts
from ..._core.dtypes import DType
from ..._core.extents import RUNTIME, Dims, round_up
from ..._core.frozen_map import FrozenMap
from ..._core.memory_desc import MemoryDesc, layout_of, with_axes
from ...attrs.post_ops import glu_of
from ...gpu.generic.elementwise.glu import finish_glu
from ...gpu.generic.reorder import finish
from ...gpu.generic.reorder.elements import ReorderRef
from ...gpu.generic.reorder.quantize import ReorderQuantize

_CONVERSION_VIEWS = ("dst", "dst_scales", "dst_zero_points", "rounding_seed")
_OPERANDS = ("src", "weights")
_SCRATCH_ALIGNMENT = 256


class Step(NamedTuple):
    launch: Launch
    part: Callable[[Any], Problem]
    """Takes a call's problem to the one that the launch was generated for."""


def plan(kernel: Kernel[P], problem: P, facts: DeviceFacts) -> list[Step]:
    return [] if problem.is_empty else list(_steps(kernel, problem, facts))


def scratch_layout(steps: Sequence[Step], problem: Problem) -> tuple[dict[str, int], int]:
    """The byte offset of each buffer in the scratchpad, and the size of the whole."""
    sizes: dict[str, int] = {}
    for launch, part in steps:
        for name, size in launch.scratch.items():
            sizes[name] = max(sizes.get(name, 0), size(part(problem)))
    offsets, total = {}, 0
    for name, nbytes in sizes.items():
        offsets[name] = total
        total += round_up(nbytes, _SCRATCH_ALIGNMENT)
    return offsets, total


def main_part(kernel: Kernel[Any], problem: P) -> P:
    """What the kernel itself is asked to do."""
    if kernel.finds_scales:
        return problem
    if not _leaves_glu(kernel, problem):
        return _unquantized_part(problem)
    kept = (*_OPERANDS, "offsets")
    views = {name: view for name, view in problem.views.items() if name.startswith(kept)}
    views["dst"] = _product_view(problem, written=True)
    return attrs.evolve(problem.with_views(views), post_ops=(), dst_mode="static")


def _unquantized_part(problem: P) -> P:
    if not _is_staged(problem):
        return problem
    views = {name: view for name, view in problem.views.items() if name not in _CONVERSION_VIEWS}
    views["dst"] = _staging_view(problem, written=True)
    return attrs.evolve(problem.with_views(views), dst_mode="static")


def _steps(kernel: Kernel[P], problem: P, facts: DeviceFacts) -> Iterator[Step]:
    part = functools.partial(main_part, kernel)
    yield from (Step(launch, part) for launch in kernel.launches(part(problem), facts))
    if leaves_glu := _leaves_glu(kernel, problem):
        yield Step(finish_glu(_glu_part(problem), facts), _glu_part)
    if _is_staged(problem) and not kernel.finds_scales:
        yield from _quantizing_steps(problem, facts, is_reference=kernel.name.endswith(":ref"))
    for name, view in problem.views.items():
        is_done = (
            name == "dst" and kernel.writes_padding and not (_is_staged(problem) or leaves_glu)
        )
        if view.written and layout_of(view.desc).is_padded and not is_done:
            yield from _padding_steps(problem, name, facts)


def _quantizing_steps(problem: Problem, facts: DeviceFacts, is_reference: bool) -> Iterator[Step]:
    conversion = _conversion_part(problem)
    converter: Kernel[ReorderProblem] = ReorderQuantize()
    try:
        require(not is_reference, "a reference shares no kernel with those that it judges")
        converter.check(conversion, facts)
    except Refusal:
        converter = ReorderRef()
        if problem.dst_mode != "static":
            scales = finish.dynamic_scales(_scales_part(problem), problem.dst.dtype, facts)
            yield Step(scales, _scales_part)
    yield from (Step(launch, _conversion_part) for launch in converter.launches(conversion, facts))


def _padding_steps(problem: Problem, name: str, facts: DeviceFacts) -> Iterator[Step]:
    def part(whole: Problem) -> Problem:
        view = whole.views[name]
        padded = with_axes(view.desc, [Axis(a.padded, *a[1:]) for a in view.axes])
        dst = View.of(view.argument, padded, view.desc.dims, written=True)
        return Problem(views=FrozenMap({"dst": dst}))

    view = problem.views[name]
    for index, axis in enumerate(view.axes):
        if axis.padded != axis.extent or (axis.blocks and axis.extent == RUNTIME):
            for nibble in range(2 if view.dtype.bits == 4 else 1):
                yield Step(finish.zero_padding(part(problem), index, nibble, facts), part)


def _is_staged(problem: Problem) -> bool:
    packs = problem.dst.dtype.bits == 4 and not problem.writes_nibbles
    return packs or problem.dst_mode != "static"


def _staging_view(problem: Problem, written: bool) -> View:
    return _temporary("unquantized", problem, problem.dst.extents, written)


def _product_view(problem: Problem, written: bool) -> View:
    return _temporary("product", problem, (*problem.dst.extents[:-1], problem.n), written)


def _temporary(name: str, problem: Problem, dims: Dims, written: bool) -> View:
    stored = (1, *dims[1:]) if "offsets" in problem.views else dims  # Groups share the rows.
    desc = MemoryDesc(stored, DType.f64 if problem.uses_f64 else DType.f32)
    return View.of(TEMPORARY_PREFIX + name, desc, dims, written=written)


def _leaves_glu(kernel: Kernel[Any], problem: Problem) -> bool:
    return glu_of(problem.post_ops) is not None and not kernel.fuses_glu


def _glu_part(problem: Problem) -> Problem:
    whole = _unquantized_part(problem)
    views = {name: view for name, view in whole.views.items() if not name.startswith(_OPERANDS)}
    views["src"] = _product_view(problem, written=False)
    return Problem(views=FrozenMap(views), post_ops=problem.post_ops)


def _scales_part(problem: Problem) -> Problem:
    views = {"src": _staging_view(problem, written=False), "dst": problem.views["dst_scales"]}
    if "dst_zero_points" in problem.views:
        views["zero_points"] = problem.views["dst_zero_points"]
    return Problem(views=FrozenMap(views))


def _conversion_part(problem: Problem) -> ReorderProblem:
    views = {name: view for name, view in problem.views.items() if name in _CONVERSION_VIEWS}
    views["src"] = _staging_view(problem, written=False)
    return ReorderProblem(views=FrozenMap(views), dst_mode=problem.dst_mode)
