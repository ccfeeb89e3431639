"""Softmax and RMS norm: each reduces a row, the last axis, and then writes it."""

import abc
from typing import ClassVar

import attrs

from ...._codegen.epilogue import real_literal
from ...._codegen.kernel import Grid, Kernel, Launch, flat_grid, require
from ...._codegen.problem import Problem
from ...._codegen.source import Source
from ...._core.device_facts import DeviceFacts
from ...._core.extents import RUNTIME, Dims, ceil_div

_GROUP = 256
_LANES_FOR_RUNTIME_ROWS = 128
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


@attrs.frozen(cache_hash=True, kw_only=True)
class RmsNormProblem(RowProblem):
    kind = "rms_norm"
    file = "gpu/generic/rows/rms_norm.cl"
    epsilon: float

    def constants(self) -> dict[str, str]:
        return {"EPSILON": real_literal(self.epsilon)}


def _source(problem: RowProblem, facts: DeviceFacts) -> Source[RowProblem]:
    source = Source(problem, facts)
    source.define(**problem.constants())
    return source


def _kept_chunks(columns: int, lanes: int, most: int) -> int:
    chunks = ceil_div(columns, 8 * lanes)
    return chunks if 0 < chunks <= most else 0


@attrs.frozen
class _RowKernel(Kernel[RowProblem]):
    kind: str
    suffix: ClassVar[str]

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"generic:{self.kind}:{self.suffix}"


class RowsByGroup(_RowKernel):
    """Up to a work-group shares a row."""

    suffix = "group"

    def check(self, problem: RowProblem, facts: DeviceFacts) -> None:
        limit = facts.max_work_group
        require(limit >= _GROUP, f"it needs work-groups of {_GROUP}, and the limit is {limit}")

    def drawback(self, problem: RowProblem, facts: DeviceFacts) -> str | None:
        return "barriers are slow on a CPU" if facts.kind == "cpu" else None

    def launches(self, problem: RowProblem, facts: DeviceFacts) -> list[Launch]:
        lanes = _LANES_FOR_RUNTIME_ROWS
        if problem.n != RUNTIME:
            two_chunks_each = 1 << (ceil_div(problem.n, 16) - 1).bit_length()
            lanes = min(two_chunks_each, _GROUP)
        rows = _GROUP // lanes

        def grid(p: Problem) -> Grid:
            return (ceil_div(p.batch * p.m, rows) * _GROUP,), (_GROUP,)

        source = _source(problem, facts)
        kept = _kept_chunks(problem.n, lanes, _MOST_KEPT_IN_REGISTERS)
        source.define(LANES=lanes, ROWS=rows, KEPT=kept, BY_GROUP=True)
        return [source.launch(problem.file, "rows_vector", grid)]


class RowsSerial(_RowKernel):
    """One work-item takes whole rows, eight columns at a time."""

    suffix = "serial"

    def launches(self, problem: RowProblem, facts: DeviceFacts) -> list[Launch]:
        def rows(p: Problem) -> int:
            return RUNTIME if p.n == RUNTIME else ceil_div(_COLUMNS_PER_CPU_ITEM, p.n)

        def grid(p: Problem) -> Grid:
            return (ceil_div(p.batch * p.m, rows(p)),), (1,)

        source = _source(problem, facts)
        source.value("ROWS", rows)
        source.define(LANES=1, KEPT=_kept_chunks(problem.n, 1, _MOST_KEPT_ON_STACK), BY_GROUP=False)
        return [source.launch(problem.file, "rows_vector", grid)]

    def check(self, problem: RowProblem, facts: DeviceFacts) -> None:
        require(facts.kind != "gpu", "it runs one work-item per group, and the device is a GPU")


class RowsRef(_RowKernel):
    suffix = "ref"

    def launches(self, problem: RowProblem, facts: DeviceFacts) -> list[Launch]:
        source = _source(problem, facts)
        return [source.launch(problem.file, "rows_ref", lambda p: flat_grid(p.batch * p.m, facts))]


SOFTMAX, RMS_NORM = (
    (RowsByGroup(kind), RowsSerial(kind), RowsRef(kind)) for kind in ("softmax", "rms_norm")
)
