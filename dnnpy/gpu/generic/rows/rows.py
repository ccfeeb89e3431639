"""Softmax, RMS norm and layer norm: each reduces a row, the last axis, and then writes it."""

import abc
from typing import ClassVar

import attrs

from ...._codegen.epilogue import real_literal
from ...._codegen.kernel import Grid, Launch, flat_grid
from ...._codegen.problem import Problem
from ...._codegen.source import Source
from ...._core.device_facts import DeviceFacts
from ...._core.extents import RUNTIME, Dims, ceil_div, round_up
from ..roles import GROUP, ByGroup, OfKind, Serial, lanes_for

_LANES_FOR_RUNTIME_ROWS = 128
_FEWEST_LANES = 4
_MOST_KEPT_IN_REGISTERS = 4
_MOST_KEPT_ON_STACK = 1024
_COLUMNS_PER_CPU_ITEM = 8192


@attrs.frozen(cache_hash=True, kw_only=True)
class RowProblem(Problem):
    file: ClassVar[str]

    @abc.abstractmethod
    def constants(self) -> dict[str, str]: ...

    def mergeable_axes(self) -> Dims:
        return tuple(range(len(self.dst.extents) - 2))

    def fixed_axes(self, name: str) -> Dims | None:
        return (-1,)


@attrs.frozen(cache_hash=True, kw_only=True)
class SoftmaxProblem(RowProblem):
    """With a view `causal_offset`, row m sees the columns up to m + that offset."""

    kind = "softmax"
    file = "gpu/generic/rows/softmax.cl"
    scale: float
    log: bool
    inf_as_zero: bool

    def constants(self) -> dict[str, str]:
        flags = {"LOG": str(int(self.log)), "INF_AS_ZERO": str(int(self.inf_as_zero))}
        return {"SCALE": real_literal(self.scale), **flags}

    def mergeable_axes(self) -> Dims:
        axes = super().mergeable_axes()
        return axes[:-1] if "causal_offset" in self.views else axes

    def fixed_axes(self, name: str) -> Dims | None:
        return ()


@attrs.frozen(cache_hash=True, kw_only=True)
class RmsNormProblem(RowProblem):
    kind = "rms_norm"
    file = "gpu/generic/rows/rms_norm.cl"
    epsilon: float

    def constants(self) -> dict[str, str]:
        return {"EPSILON": real_literal(self.epsilon)}


@attrs.frozen(cache_hash=True, kw_only=True)
class LayerNormProblem(RmsNormProblem):
    """With views `mean` and `variance`, it takes those and computes none."""

    kind = "layer_norm"
    file = "gpu/generic/rows/layer_norm.cl"


def _source(problem: RowProblem, facts: DeviceFacts) -> Source[RowProblem]:
    source = Source(problem, facts)
    source.define(**problem.constants())
    return source


def _kept_chunks(columns: int, lanes: int, most: int) -> int:
    chunks = ceil_div(columns, 8 * lanes)
    return chunks if 0 < chunks <= most else 0


class RowsByGroup(ByGroup[RowProblem]):
    def launches(self, problem: RowProblem, facts: DeviceFacts) -> list[Launch]:
        lanes = _LANES_FOR_RUNTIME_ROWS
        if problem.n != RUNTIME:
            lanes = max(_FEWEST_LANES, lanes_for(ceil_div(problem.n, 16)))  # Two chunks each.
        rows = GROUP // lanes

        def grid(p: Problem) -> Grid:
            return (ceil_div(p.batch * p.m, rows) * GROUP,), (GROUP,)

        source = _source(problem, facts)
        kept = round_up(_kept_chunks(problem.n, lanes, _MOST_KEPT_IN_REGISTERS), 2)
        source.define(LANES=lanes, ROWS=rows, KEPT=kept, BY_GROUP=True)
        return [source.launch(problem.file, "rows_vector", grid)]


class RowsSerial(Serial[RowProblem]):
    def launches(self, problem: RowProblem, facts: DeviceFacts) -> list[Launch]:
        def rows(p: Problem) -> int:
            return RUNTIME if p.n == RUNTIME else ceil_div(_COLUMNS_PER_CPU_ITEM, p.n)

        def grid(p: Problem) -> Grid:
            return (ceil_div(p.batch * p.m, rows(p)),), (1,)

        source = _source(problem, facts)
        source.value("ROWS", rows)
        fits = _kept_chunks(problem.n, 1, _MOST_KEPT_ON_STACK) > 0
        source.define(LANES=1, KEPT=fits * _MOST_KEPT_ON_STACK, BY_GROUP=False)
        return [source.launch(problem.file, "rows_vector", grid)]


class RowsRef(OfKind[RowProblem]):
    suffix = "ref"

    def launches(self, problem: RowProblem, facts: DeviceFacts) -> list[Launch]:
        source = _source(problem, facts)
        return [source.launch(problem.file, "rows_ref", lambda p: flat_grid(p.batch * p.m, facts))]


SOFTMAX, RMS_NORM, LAYER_NORM = (
    (RowsByGroup(kind), RowsSerial(kind), RowsRef(kind))
    for kind in ("softmax", "rms_norm", "layer_norm")
)
