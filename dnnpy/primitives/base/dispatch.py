"""Asks each kernel of an ordered list about a problem, and keeps the answers."""

import enum
import os
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import attrs

from ..._codegen.kernel import Kernel, Refusal, require
from ..._codegen.problem import GemmProblem, Problem
from ..._codegen.tunable import winner_key
from ..._core.device_facts import DeviceFacts
from ..._core.errors import Unimplemented
from .plan import main_part

Kernels = Sequence[Kernel[Any]]


class Judge(Protocol):
    def fault(
        self,
        kernel: Kernel[Any],
        reference: Kernel[Any],
        problem: Problem,
        facts: DeviceFacts,
        rows: int | None,
    ) -> str | None:
        """Why the kernel cannot be trusted with such a problem, or with a gemm of `rows` rows."""


@attrs.frozen(cache_hash=True)
class Policy:
    """What steers dispatch, beside the problem."""

    facts: DeviceFacts
    impl: str | None = None
    skipped: tuple[str, ...] = ()
    folds: bool = True
    judge: Judge | None = None
    """What runs first-use checks. Without one, dispatch needs no device."""

    @classmethod
    def from_environment(
        cls, facts: DeviceFacts, impl: str | None, judge: Judge | None
    ) -> "Policy":
        skipped = os.environ.get("DNNPY_SKIP_IMPL", "").lower().split(",")
        folds = os.environ.get("DNNPY_RESHAPE", "").strip() != "0"
        return cls(facts, impl, tuple(filter(None, map(str.strip, skipped))), folds, judge)

    def fault(
        self, kernels: Kernels, kernel: Kernel[Any], problem: Problem, rows: int | None = None
    ) -> str | None:
        if self.judge is None:
            return None
        return self.judge.fault(kernel, kernels[-1], problem, self.facts, rows)


class _Rank(enum.IntEnum):
    TUNED = enum.auto()
    SUITED = enum.auto()
    SLOWER = enum.auto()
    OTHER_LAYOUTS = enum.auto()
    REFERENCE = enum.auto()


class Verdict(NamedTuple):
    kernel: Kernel[Any]
    reason: str
    where: str


class Selection(NamedTuple):
    problem: Problem
    """With every `any` resolved."""
    ranked: tuple[Kernel[Any], ...]
    """The kernels that accept the problem, best first."""
    runnable: tuple[Kernel[Any], ...]
    """Those of them that accept the layouts chosen."""
    passed_over: tuple[Verdict, ...]


def select(kernels: Kernels, problem: Problem, policy: Policy) -> Selection:
    """The first kernel that accepts picks the layouts, whatever M is; then the fastest runs."""
    facts = policy.facts
    if problem.uses_f64 and not facts.has_f64:
        raise Unimplemented(f"a tensor is f64, but {facts.name} lacks cl_khr_fp64")
    wanted = kernels if policy.impl is None else named(kernels, policy.impl)
    if not wanted:
        known = ", ".join(kernel.name for kernel in kernels)
        raise Unimplemented(f"impl={policy.impl!r} matches no {problem.kind} kernel: {known}")
    skipped = [kernel for name in policy.skipped for kernel in named(kernels, name)]

    resolved: Problem | None = None
    ranks: dict[Kernel[Any], _Rank] = {}
    verdicts = []
    for kernel in wanted:
        try:
            require(kernel not in skipped, "DNNPY_SKIP_IMPL turns it off")
            is_named = policy.impl is not None and policy.impl.lower() in kernel.name.split(":")[-1]
            require(
                is_named or policy.impl == kernel.name or not kernel.is_emulated(facts),
                "it is for other devices, and only impl= asks for its emulation",
            )
            own = _accepted(kernel, problem, facts, is_last=kernel is kernels[-1])
            if resolved is None and own is not problem:
                # Layouts must not depend on M, so neither may the check that lets it pick them.
                fault = policy.fault(kernels, kernel, own, rows=1)
                require(not fault, str(fault))
        except Refusal as refusal:
            verdicts.append(Verdict(kernel, str(refusal), location_of(refusal)))
            continue
        resolved = resolved or own
        rank, reason = _rank(kernel, resolved, own != resolved, facts)
        ranks[kernel] = _Rank.REFERENCE if kernel is kernels[-1] else rank
        if reason:
            verdicts.append(Verdict(kernel, reason, _origin_of(kernel)))
    if resolved and (winner := _tuners_choice(ranks, resolved, facts)):
        first = min(ranks, key=ranks.__getitem__)
        if winner is not first:
            reason = f"the tuning file says that {winner.name} is faster"
            verdicts = [verdict for verdict in verdicts if verdict.kernel is not first]
            verdicts.append(Verdict(first, reason, _origin_of(first)))
        ranks[winner] = _Rank.TUNED
    ranked = tuple(sorted(ranks, key=ranks.__getitem__))
    runnable = tuple(kernel for kernel in ranked if ranks[kernel] != _Rank.OTHER_LAYOUTS)
    while resolved and runnable and (fault := policy.fault(kernels, runnable[0], resolved)):
        failed, runnable = runnable[0], runnable[1:]
        ranked = tuple(kernel for kernel in ranked if kernel is not failed)
        verdicts = [verdict for verdict in verdicts if verdict.kernel is not failed]
        verdicts.append(Verdict(failed, fault, _origin_of(failed)))
    if resolved is None or not runnable:
        reasons = "; ".join(f"{verdict.kernel.name}: {verdict.reason}" for verdict in verdicts)
        raise Unimplemented(f"no {problem.kind} kernel accepts the problem. {reasons}")
    passed_over = tuple(verdict for verdict in verdicts if verdict.kernel is not ranked[0])
    return Selection(resolved, ranked, runnable, passed_over)


def _accepted(kernel: Kernel[Any], problem: Problem, facts: DeviceFacts, is_last: bool) -> Problem:
    if not is_last:
        require(not problem.has_zero_extent, "an extent is 0")
        require(not problem.is_huge, "an extent needs 64-bit indices")
    missing = sorted(problem.features - kernel.features)
    require(not missing, f"it does not take {' or '.join(missing)}")
    if any(view.desc.is_any for view in problem.views.values()):
        part = main_part(kernel, problem)
        wishes = kernel.layouts(part, facts).items()
        problem = problem.with_layouts(
            {part.views[name].argument: desc for name, desc in wishes if name in part.views}
        )
    kernel.check(main_part(kernel, problem), facts)
    return problem


def _rank(
    kernel: Kernel[Any], resolved: Problem, wants_other_layouts: bool, facts: DeviceFacts
) -> tuple[_Rank, str | None]:
    if wants_other_layouts:
        try:
            kernel.check(main_part(kernel, resolved), facts)
        except Refusal as refusal:
            return _Rank.OTHER_LAYOUTS, f"with the layouts of an earlier kernel, {refusal}"
    drawback = kernel.drawback(main_part(kernel, resolved), facts)
    return (_Rank.SLOWER if drawback else _Rank.SUITED), drawback


def _tuners_choice(
    ranks: Mapping[Kernel[Any], _Rank], problem: Problem, facts: DeviceFacts
) -> Kernel[Any] | None:
    if not (facts.tuning and isinstance(problem, GemmProblem)):
        return None
    able = (kernel for kernel, rank in ranks.items() if rank != _Rank.OTHER_LAYOUTS)
    return next((k for k in able if facts.tuning.get(winner_key(k, problem)) == (1,)), None)


def named(kernels: Kernels, text: str) -> Kernels:
    text = text.lower()
    exact = [kernel for kernel in kernels if text in (kernel.name, kernel.name.split(":")[-1])]
    return exact or [kernel for kernel in kernels if text in kernel.name]


def location_of(error: Exception) -> str:
    """The file and line of the check that raised `error`."""
    frames = list(traceback.walk_tb(error.__traceback__))
    frame, line = frames[-2 if frames[-1][0].f_code is require.__code__ else -1]
    return _location(frame.f_code.co_filename, line)


def _origin_of(kernel: Kernel[Any]) -> str:
    code = type(kernel).drawback.__code__
    return _location(code.co_filename, code.co_firstlineno)


def _location(path: str, line: int) -> str:
    return f"dnnpy{path.rpartition('dnnpy')[2]}:{line}"
