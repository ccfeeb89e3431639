"""Concat of tensors with RUNTIME values: a launch for each source."""

import functools
import operator
from collections.abc import Callable
from typing import TypeVar

import attrs

from ...._codegen.concat_problem import RUNTIME_VALUES, ConcatProblem
from ...._codegen.kernel import Kernel, Launch, require
from ...._codegen.problem import Problem, ReorderProblem
from ...._core.device_facts import DeviceFacts
from ...._core.frozen_map import FrozenMap
from ..reorder.chunks import chunks_launch

T = TypeVar("T")


class ConcatChunks(Kernel[ConcatProblem]):
    name = "generic:concat:chunks"
    features = frozenset([RUNTIME_VALUES])

    def check(self, problem: ConcatProblem, facts: DeviceFacts) -> None:
        require(problem.features, "no tensor has RUNTIME values")
        dtype = problem.dst.dtype
        require(dtype.bits >= 8, f"dst is {dtype}, whose elements share bytes")

    def launches(self, problem: ConcatProblem, facts: DeviceFacts) -> list[Launch]:
        return [_launch(problem, facts, name) for name in problem.starts]


@attrs.frozen(cache_hash=True, kw_only=True)
class _Slice(ReorderProblem):
    start: int


def _slice(problem: ConcatProblem, name: str) -> _Slice:
    """Every source is called src, so that those of one layout share a program."""
    extents = problem.views[name].extents
    views = {"dst": attrs.evolve(problem.dst, extents=extents)}
    for suffix in ("", "_scales"):
        if view := problem.views.get(name + suffix):
            views[f"src{suffix}"] = attrs.evolve(view, argument=f"src{suffix}")
    return _Slice(views=FrozenMap(views), post_ops=problem.post_ops, start=problem.starts[name])


def _launch(problem: ConcatProblem, facts: DeviceFacts, name: str) -> Launch:
    def of_slice(getter: Callable[[Problem], T]) -> Callable[[ConcatProblem], T]:
        return lambda whole: getter(part(whole))

    part = functools.lru_cache(maxsize=1)(functools.partial(_slice, name=name))
    launch = chunks_launch(part(problem), facts, problem.axis, operator.attrgetter("start"))
    return attrs.evolve(
        launch,
        buffers={key.replace("src", name): bits for key, bits in launch.buffers.items()},
        values=[of_slice(value) for value in launch.values],
        grid=of_slice(launch.grid),
    )
