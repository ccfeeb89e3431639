"""Binary, eltwise and eltwise's gradient: one kernel file, with a formula for each."""

import abc

import attrs

from ...._codegen.epilogue import eltwise_call, real_literal
from ...._codegen.kernel import Grid, Kernel, Launch, flat_grid
from ...._codegen.problem import Problem
from ...._codegen.source import Source
from ...._core.device_facts import DeviceFacts
from ...._core.extents import Dims, ceil_div
from ....attrs.post_ops import DST_TWIN, Eltwise

_FILE = "gpu/generic/elementwise/elementwise.cl"
_CHUNKS_PER_CPU_ITEM = 2048


@attrs.frozen(cache_hash=True, kw_only=True)
class ElementwiseProblem(Problem):
    """`dst = epilogue(formula)`, where the formula reads each source at dst's own index."""

    @abc.abstractmethod
    def formula(self) -> str:
        """C statements that set `x`, of type T. `LOAD(view)` reads a view."""

    def fixed_axes(self, name: str) -> Dims | None:
        return ()


@attrs.frozen(cache_hash=True, kw_only=True)
class BinaryProblem(ElementwiseProblem):
    kind = "binary"
    alg: str

    def formula(self) -> str:
        value = f"binary_{self.alg}(x, y)"
        if self.alg == "select":
            value = "LOAD(cond) != (T)0 ? x : y"
        first, second = real_value(self, "src_0"), real_value(self, "src_1")
        return f"x = {first}; const T y = {second}; x = {value};"


@attrs.frozen(cache_hash=True, kw_only=True)
class EltwiseProblem(ElementwiseProblem):
    kind = "eltwise"
    function: Eltwise

    def formula(self) -> str:
        return f"x = {real_value(self, 'src')}; x = {eltwise_call(self.function, 'x')};"


@attrs.frozen(cache_hash=True, kw_only=True)
class EltwiseBackwardProblem(EltwiseProblem):
    """`src` is the forward pass's input, or its output for a twin; `dst` is diff_src."""

    def formula(self) -> str:
        alg, alpha, beta = attrs.astuple(self.function)
        slope = f"slope_{alg.replace(DST_TWIN, '_from_dst')}"
        call = f"{slope}(x, {real_literal(alpha)}, {real_literal(beta)})"
        return f"x = LOAD(src); x = LOAD(diff_dst) * {call};"


def real_value(problem: Problem, name: str) -> str:
    """C for view `name` with its zero point and scale applied, in terms of `LOAD(view)`."""
    text = f"LOAD({name})"
    for operator, parameter in (("-", f"{name}_zero_points"), ("*", f"{name}_scales")):
        if parameter in problem.views:
            text = f"({text} {operator} LOAD({parameter}))"
    return text


def _source(problem: ElementwiseProblem, facts: DeviceFacts) -> Source[ElementwiseProblem]:
    source = Source(problem, facts)
    source.define(FORMULA=problem.formula())
    return source


class ElementwiseVector(Kernel[ElementwiseProblem]):
    def launches(self, problem: ElementwiseProblem, facts: DeviceFacts) -> list[Launch]:
        source = _source(problem, facts)
        source.define(SPAN=chunks_per_item(facts))
        return [source.launch(_FILE, "elementwise_vector", lambda p: chunk_grid(p, p.n, facts))]


class ElementwiseRef(Kernel[ElementwiseProblem]):
    def launches(self, problem: ElementwiseProblem, facts: DeviceFacts) -> list[Launch]:
        def grid(p: Problem) -> Grid:
            return flat_grid(p.batch * p.m * p.n, facts)

        return [_source(problem, facts).launch(_FILE, "elementwise_ref", grid)]


def chunks_per_item(facts: DeviceFacts) -> int:
    """SPAN in chunks.h. A CPU core wants a long run, and a GPU thread the least it can have."""
    return _CHUNKS_PER_CPU_ITEM if facts.kind == "cpu" else 1


def chunk_grid(problem: Problem, columns: int, facts: DeviceFacts) -> Grid:
    chunks = problem.row_tiles(1) * ceil_div(columns, 8)
    if facts.kind == "cpu":
        return (ceil_div(chunks, _CHUNKS_PER_CPU_ITEM),), (1,)
    return flat_grid(chunks, facts)


class BinaryVector(ElementwiseVector):
    name = "generic:binary:vector"


class BinaryRef(ElementwiseRef):
    name = "generic:binary:ref"


class EltwiseVector(ElementwiseVector):
    name = "generic:eltwise:vector"


class EltwiseRef(ElementwiseRef):
    name = "generic:eltwise:ref"


BINARY = (BinaryVector(), BinaryRef())
ELTWISE = (EltwiseVector(), EltwiseRef())
