"""Decides whether a kernel may run a problem, and remembers it in memory and on disk."""

import functools
import hashlib
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import attrs

from ...._codegen.kernel import Kernel, Refusal
from ...._codegen.problem import Problem
from ...._codegen.tunable import TunableGemm
from ...._core.device_facts import DeviceFacts
from ...._core.errors import DeviceError, InvalidArguments, KernelCheckWarning, warn_once
from ...._core.frozen_map import FrozenMap
from ...._core.lru import LruCache
from ...._runtime import disk_cache
from ...._runtime.engine import Engine, backend_of
from ...._runtime.failures import BuildError, ForkState
from ..plan import Step, main_part, plan
from .samples import difference
from .shrink import Small, Unchecked, shrunk
from .trial import Trespass, results

_DISK_FORMAT = "verdicts-v1"
"""An entry is the fault in UTF-8, empty for a pass. New samples or tolerances need a new one."""
_GROWTHS = (1, 4, 16, 2**10)


class Checker:
    """For one device under one runtime. Descriptors outlive engines, so it borrows a live one."""

    def __init__(self, checks_all: bool) -> None:
        self._checks_all = checks_all
        self._engines: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()
        self._faults: LruCache[str] = LruCache(4096)
        self._lock = threading.RLock()

    def lend(self, engine: Engine) -> None:
        if id(engine) not in self._engines:
            self._engines[id(engine)] = engine

    def fault(
        self,
        kernel: Kernel[Any],
        reference: Kernel[Any],
        problem: Problem,
        facts: DeviceFacts,
        rows: int | None,
    ) -> str | None:
        if kernel is reference or problem.is_empty:
            return None
        if kernel.has_been_run(facts) and not self._checks_all:
            return None
        try:
            small, facts = _stand_in(kernel, problem, facts, rows)
        except Unchecked as reason:
            return _unchecked(kernel, facts, reason) or None
        with self._lock:
            fault = self._faults.get(key := (kernel, small, facts))
            if fault is None:
                fault = self._faults.put(key, self._decide(kernel, reference, small, facts))
        if fault:
            warn_once(
                KernelCheckWarning,
                (kernel.name, facts.name, *(view.dtype for view in problem.views.values())),
                f"{kernel.name} failed its first-use check on {facts.name}, and is passed over: "
                f"{fault}. Please report this, with the output of `dnnpy doctor`",
            )
        return f"it failed its first-use check: {fault}" if fault else None

    def _decide(
        self, kernel: Kernel[Any], reference: Kernel[Any], small: Small, facts: DeviceFacts
    ) -> str:
        engine = next(filter(None, (ref() for ref in self._engines.valuerefs())))
        plans = _plans(kernel, reference, small, facts)
        name = _entry_name(engine, plans, small)
        if (entry := disk_cache.read(_DISK_FORMAT, name)) is not None:
            return entry.decode()
        try:
            fault = _compare(engine, kernel, plans, small)
        except Unchecked as reason:
            return _unchecked(kernel, facts, reason)
        except DeviceError as error:  # Not kept: memory may be short only now.
            return str(error)
        disk_cache.write(_DISK_FORMAT, name, fault.encode())
        return fault


def checker_for(engine: Engine) -> Checker | None:
    setting = os.environ.get("DNNPY_CHECK_KERNELS", "").strip().lower() or "1"
    if setting == "0":
        return None
    if setting not in ("1", "all"):
        raise InvalidArguments(f"DNNPY_CHECK_KERNELS={setting!r} is not one of 0, 1, all")
    backend = backend_of(engine)
    checker = _checker(backend.device, backend.runtime, setting == "all")
    checker.lend(engine)
    return checker


@functools.cache
def _checker(device: Any, runtime: str, checks_all: bool) -> Checker:
    return Checker(checks_all)


def check_afresh(
    engine: Engine, kernel: Kernel[Any], reference: Kernel[Any], problem: Problem
) -> str:
    """The fault, or "". No earlier verdict is read, and this one takes its place on disk."""
    small, facts = _stand_in(kernel, problem, backend_of(engine).facts, None)
    plans = _plans(kernel, reference, small, facts)
    fault = _compare(engine, kernel, plans, small)
    disk_cache.write(_DISK_FORMAT, _entry_name(engine, plans, small), fault.encode())
    return fault


def _stand_in(
    kernel: Kernel[Any], problem: Problem, facts: DeviceFacts, rows: int | None
) -> tuple[Small, DeviceFacts]:
    """The smallest like problem that the kernel accepts, and facts that give it the same tile."""
    part: Any = main_part(kernel, problem)
    smallest, reason = None, ""
    for growth in _GROWTHS:
        if smallest and growth == _GROWTHS[-1]:
            break
        small = shrunk(part, growth, rows)
        compiled: Any = small.compiled
        try:
            kernel.check(compiled, facts)
        except Refusal as refusal:
            reason = f"it refuses a smaller problem, since {refusal}"
            continue
        if rows or not isinstance(kernel, TunableGemm):
            return small, attrs.evolve(facts, tuning=FrozenMap())
        tile = kernel.tile(part, facts)
        tuned = attrs.evolve(facts, tuning=FrozenMap({kernel.tuning_key(compiled): tile}))
        if kernel.tile(compiled, tuned) == tile:  # One that splits K needs a longer K.
            return small, tuned
        smallest = smallest or (small, tuned)
    if smallest is None:
        raise Unchecked(reason)
    return smallest


def _plans(
    kernel: Kernel[Any], reference: Kernel[Any], small: Small, facts: DeviceFacts
) -> tuple[list[Step], list[Step]]:
    """A reference that takes no RUNTIME values is compiled for the actual ones."""
    known = small.actual if small.compiled.features - reference.features else small.compiled
    return plan(kernel, small.compiled, facts), plan(reference, known, facts)


def _compare(
    engine: Engine, kernel: Kernel[Any], plans: Sequence[Sequence[Step]], small: Small
) -> str:
    problem = small.actual
    try:
        ForkState.check()
        if backend_of(engine).is_capturing():
            raise Unchecked("a CUDA graph is being captured. Run the call once before that")
        expected = results(engine, "the reference", plans[1], problem)
    except (DeviceError, Trespass) as error:
        raise Unchecked(f"the reference cannot run: {_first_line(error)}") from None
    try:
        got = results(engine, kernel.name, plans[0], problem)
    except BuildError as error:
        return f"the driver cannot build it: {error.first_error}"
    except Trespass as error:
        return str(error)
    for name, values in got.items():
        if fault := difference(problem, problem.views[name], values, expected[name]):
            return f"in {name}, {fault}"
    return ""


def _entry_name(engine: Engine, plans: Sequence[Sequence[Step]], small: Small) -> str:
    """A program's digest covers its source, the device and the driver."""
    backend = backend_of(engine)
    launches = [
        (backend.programs.digest(launch.text), launch.grid(part(small.actual)))
        for steps in plans
        for launch, part in steps
    ]
    shapes = [(view.desc, view.extents) for view in small.actual.views.values()]
    return hashlib.sha256(f"{backend.runtime}{launches}{shapes}".encode()).hexdigest()


def _unchecked(kernel: Kernel[Any], facts: DeviceFacts, reason: Unchecked) -> str:
    message = f"{kernel.name} is untried on {facts.name}, and runs without a check: {reason}"
    warn_once(KernelCheckWarning, message, message)
    return ""


def _first_line(error: Exception) -> str:
    return error.first_error if isinstance(error, BuildError) else str(error)
