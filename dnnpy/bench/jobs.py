"""Runs cases in several processes, since a driver builds one kernel at a time on one core."""

import collections
import itertools
import multiprocessing
import signal
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor

from .runner import Outcome, Runner
from .script import Case, Choice, Script

_QUEUED_PER_JOB = 4  # so that one slow case leaves no process idle
_runner: Runner


def outcomes(script: Script, cases: Iterable[Case]) -> Iterator[tuple[Case, Outcome]]:
    """In the cases' order."""
    spawn = multiprocessing.get_context("spawn")  # OpenCL does not survive a fork
    pool = ProcessPoolExecutor(script["--jobs"], spawn, _start, (script.settings,))
    submitted = ((case, pool.submit(_run, case)) for case in cases)
    try:
        queue: collections.deque[tuple[Case, Future[Outcome]]] = collections.deque(
            itertools.islice(submitted, script["--jobs"] * _QUEUED_PER_JOB)
        )
        while queue:
            case, future = queue.popleft()
            yield case, future.result()
            queue.extend(itertools.islice(submitted, 1))
    finally:
        pool.shutdown(cancel_futures=True)


def _start(settings: dict[str, Choice]) -> None:
    global _runner
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports it
    _runner = Runner(Script(settings, [], []))


def _run(case: Case) -> Outcome:
    return _runner.run(case)
