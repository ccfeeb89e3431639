"""Warns where a large problem lands on a kernel that is far slower than the device can be."""

from collections.abc import Callable
from typing import Any

from ..._codegen.attention_problem import AttentionProblem
from ..._codegen.kernel import Kernel
from ..._codegen.problem import GemmProblem, Problem
from ..._core.device_facts import DeviceFacts
from ..._core.dtypes import DType
from ..._core.errors import PerformanceWarning, warn_once
from ..._core.extents import product
from .dispatch import Kernels, Policy, Selection, named

_LARGE, _LARGE_FOR_REF = 2**30, 2**26
"""Multiplications."""
_FEW_ROWS = 16
"""Up to here memory sets the pace, whatever multiplies."""
_XMX = "cl_intel_subgroup_matrix_multiply_accumulate"

_FASTEST: dict[str, Callable[[str, DeviceFacts], bool]] = {
    "nvidia": lambda name, facts: facts.nvidia_sm >= 75,
    "intel": lambda name, facts: "xmx" in name and facts.kind == "gpu" and _XMX in facts.extensions,
    "cpu": lambda name, facts: facts.kind == "cpu",
}
"""By family: whether a kernel is among those that the device's speed depends on."""


def warn_if_slow(kernels: Kernels, selection: Selection, policy: Policy, actual: Problem) -> None:
    """`actual` gives the extents, where the selection's problem has RUNTIME."""
    if not isinstance(actual, GemmProblem | AttentionProblem) or policy.impl is not None:
        return
    chosen, facts, work = selection.ranked[0], policy.facts, _multiplications(actual)
    if work < _LARGE_FOR_REF or any(named(kernels, text) for text in policy.skipped):
        return
    fastest = [kernel for kernel in kernels if _is_fastest(kernel, facts)]
    if chosen is kernels[-1]:
        missed = [*fastest, kernels[-2]]
    elif work < _LARGE or actual.rows <= _FEW_ROWS or _is_too_precise(actual, facts):
        return
    else:
        missed = [] if set(fastest) & set(selection.runnable) else fastest
    if verdicts := [verdict for verdict in selection.passed_over if verdict.kernel in missed]:
        reasons = "; ".join(f"{kernel.name}: {reason}" for kernel, reason, _ in verdicts)
        warn_once(
            PerformanceWarning,
            (facts.name, chosen.name, *(verdict.where for verdict in verdicts)),
            f"a large {actual.kind} runs on {chosen.name}, far slower than {facts.name} can be. "
            f"{reasons}",
        )


def _is_fastest(kernel: Kernel[Any], facts: DeviceFacts) -> bool:
    rule = _FASTEST.get(kernel.family)
    return rule is not None and rule(kernel.name, facts) and not kernel.is_emulated(facts)


def _multiplications(problem: GemmProblem | AttentionProblem) -> int:
    """RUNTIME, a negative number, if they are not known yet."""
    if isinstance(problem, GemmProblem):
        return product(
            (1 if "offsets" in problem.views else problem.batch, problem.m, problem.n, problem.k)
        )
    return product((problem.batch, problem.m, problem.capacity, problem.head_size + problem.n))


def _is_too_precise(problem: GemmProblem | AttentionProblem, facts: DeviceFacts) -> bool:
    """Whether the caller's types rule out tensor cores, as plain f32 does: that is no surprise."""
    if isinstance(problem, GemmProblem):
        is_f32 = problem.src.dtype == DType.f32 and problem.fpmath == "strict"
    else:
        is_f32 = problem.query.dtype == DType.f32
    return problem.uses_f64 or (is_f32 and facts.kind != "cpu")
