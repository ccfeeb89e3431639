"""Runs one case: checks it against the reference, times it, or both."""

import contextlib
import math
import statistics
import zlib
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

import dnnpy as dnn

from . import fill, layouts, library, reference
from .drivers import problem_of
from .formats import FORMATS
from .options import TIMING_MODES
from .problem import PRODUCTS, Problem, Skip, out_of_scope
from .script import Case, Script

_MAX_CHECKED_ELEMENTS = 1 << 28  # the reference keeps several float64 copies of each tensor
_ROUND_SECONDS = 0.005  # long enough that the wait at a round's end does not count


class Outcome(NamedTuple):
    status: str  # passed, skipped, unimplemented or failed
    detail: str  # the kernel that passed, or else the reason
    timing: str = ""
    unfiltered: bool = False  # --skip-impl would have left no kernel


class Runner:
    def __init__(self, script: Script) -> None:
        self._script, self._mode = script, script["--mode"]
        self.engine = dnn.Engine(script["--engine"]) if script["--engine"] else dnn.Engine()
        self._stream = dnn.Stream(self.engine)

    def run(self, case: Case) -> Outcome:
        """Only the driver's own rules make a skip: the library refusing a valid case is a fault."""
        impl = ""
        try:
            problem = problem_of(case)
            self._check_fits(problem)
            descriptor, unfiltered = self._choose(problem, case)
            primitive = descriptor.create()
            impl = f"{primitive.impl}: "
            arguments = library.Arguments(self._stream, problem, descriptor)
            rng = generator(case, self._script["--seed"])
            timing = ""
            if self._mode in ("c", "cp"):
                self._check(problem, primitive, arguments, rng)
            elif self._mode == "b":
                self._check_repeatable(problem, primitive, arguments, rng)
            if self._mode in (*TIMING_MODES, "r"):
                arguments.store_repeating(fill.pools(problem, rng)[0], rng)
                bound = primitive.bind(**arguments.values)
                bound(self._stream)
                self._stream.wait()
                timing = "" if self._mode == "r" else self._time(problem, bound, arguments.nbytes)
            return Outcome("passed", primitive.impl, timing, unfiltered)
        except Skip as skip:
            return Outcome("skipped", str(skip))
        except dnn.Unimplemented as error:
            return Outcome("unimplemented", str(error))
        except library.Wrong as error:
            return Outcome("failed", f"{impl}{error}")
        except Exception as error:  # one case's crash must not hide the others' results
            return Outcome("failed", f"{impl}{type(error).__name__}: {error}")

    def _check_fits(self, problem: Problem) -> None:
        device, tensors = self.engine.device, problem.tensors.values()
        if any(t.dtype == "f64" for t in tensors) and "cl_khr_fp64" not in device.extensions:
            raise out_of_scope("f64 on a device without it")
        spans = [max(t.size, layouts.span(t), *t.dims) for t in tensors]
        sizes = [n * FORMATS[t.dtype].bits // 8 for n, t in zip(spans, tensors, strict=True)]
        if max(sizes) >= device.max_mem_alloc_size or sum(sizes) >= device.global_mem_size:
            raise out_of_scope("larger than the device's memory")
        if self._mode in ("c", "cp", "b") and sum(spans) > _MAX_CHECKED_ELEMENTS:
            raise out_of_scope("too large for the reference, with over 2^28 elements")

    def _choose(self, problem: Problem, case: Case) -> tuple[Any, bool]:
        descriptor = library.describe(self.engine, problem)
        names = descriptor.impls
        if case["--impl"]:
            names = _named(names, case["--impl"])
            for text in () if names else case["--impl"]:  # Emulated kernels appear only by name.
                with contextlib.suppress(dnn.Unimplemented):
                    names += library.describe(self.engine, problem, text).impls
            if not names:
                raise out_of_scope("no kernel that --impl names takes the problem")
        excluded = _named(names, case["--skip-impl"])
        allowed = [name for name in names if name not in excluded]
        best = (allowed or names)[0]
        if best != descriptor.impl or case["--impl"]:
            descriptor = library.describe(self.engine, problem, best)
        return descriptor, not allowed

    def _check(
        self, problem: Problem, primitive: Any, args: library.Arguments, rng: np.random.Generator
    ) -> None:
        data = fill.fill(problem, rng)
        if wrong := reference.mismatches(problem, data, args.outputs_for(primitive, data)):
            raise library.Wrong("; ".join(wrong))

    def _check_repeatable(
        self, problem: Problem, primitive: Any, args: library.Arguments, rng: np.random.Generator
    ) -> None:
        data = fill.inexact(problem, rng)
        first, second = args.outputs_for(primitive, data), args.outputs_for(primitive, data)
        for name in first:
            if first[name].tobytes() != second[name].tobytes():
                raise library.Wrong(f"two runs on the same data differ in {name}")

    def _time(self, problem: Problem, bound: Any, nbytes: int) -> str:
        def seconds_per_call(calls: int) -> float:
            start = perf_counter()
            for _ in range(calls):
                bound(self._stream)
            self._stream.wait()
            return (perf_counter() - start) / calls

        if fixed := self._script["--fix-times-per-prb"]:
            rounds = [seconds_per_call(fixed)]
        else:
            budget = 10 if self._mode == "f" else self._script["--max-ms-per-prb"]
            deadline = perf_counter() + budget / 1000
            rounds = [seconds_per_call(1)]
            while perf_counter() < deadline:
                rounds.append(seconds_per_call(math.ceil(_ROUND_SECONDS / min(rounds))))
        best = min(rounds)
        text = f"min_ms:{best * 1e3:.4g} median_ms:{statistics.median(rounds) * 1e3:.4g}"
        if problem.kind in PRODUCTS:
            flops = 2 * problem.tensors[problem.result].size * problem.factors()[2]
            if problem.groups and not problem.row_groups:  # The groups share the terms.
                flops //= len(problem.groups.sizes)
            if problem.kind == "deconv":  # The other taps fall between src's elements.
                flops //= math.prod(problem.settings["strides"])
            text += f" GFLOP/s:{flops / best / 1e9:.4g}"
        return f"{text} GB/s:{nbytes / best / 1e9:.4g}"


def _named(names: list[str], wanted: tuple[str, ...]) -> list[str]:
    """As with a descriptor's `impl`: the kernel of that name, or else all that contain the text."""
    found: set[str] = set()
    for text in wanted:
        exact = {name for name in names if text in (name, name.rpartition(":")[2])}
        found |= exact or {name for name in names if text in name}
    return [name for name in names if name in found]


def generator(case: Case, seed: int) -> np.random.Generator:
    """Data depend on the shapes and the seed alone, so a reproducer meets the same values."""
    return np.random.default_rng([seed, zlib.crc32(repr(case.shapes).encode())])
