"""Examines one device under one runtime. It runs as a process of its own, which may crash."""

import sys
import textwrap
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import numpy as np

from ..._codegen.kernel import Kernel
from ..._core.device_facts import DeviceFacts
from ..._core.errors import Error
from ..._runtime.engine import Engine, backend_of
from ..._runtime.memory import Memory
from ..._runtime.stream import Stream
from ..base.descriptor import lowerings_of
from ..base.first_use.checker import check_afresh
from ..base.first_use.shrink import Unchecked
from . import cases

_TIMING_SECONDS = 0.2
_WIDTH = 100


def examine(selector: str, runtime: str) -> bool:
    """Prints as it goes, so that the last line names what was running if the process dies."""
    try:
        engine = Engine(selector, runtime=runtime)
    except Error as error:
        print(f"  FAILED to start: {error}")
        return False
    facts = backend_of(engine).facts
    _print_facts(facts)
    print("\n  The reference against numpy")
    if not _step("generic:gemm:ref", partial(_check_reference, engine)):
        return False
    print("\n  Each kernel against the reference (* marks one that is untried on such a device)")
    results = []
    for kernel, problems in _usable_kernels(engine).items():
        name = kernel.name + "*" * (not kernel.has_been_run(facts))
        results += [
            _step(f"{name:28} {label}", partial(_check, engine, kernel, describe))
            for label, describe in problems
        ]
    print("\n  Timings")
    results += [_step(label, partial(_time, engine, each)) for label, each in cases.timed()]
    return all(results)


class _Fault(Exception):
    """A check that ran, and failed."""


def _step(label: str, action: Callable[[], str]) -> bool:
    print(f"    {label:44} ", end="", flush=True)
    try:
        print(action(), flush=True)
    except (Error, Unchecked, _Fault) as error:
        print(f"FAILED: {error}", flush=True)
        return False
    return True


def _print_facts(facts: DeviceFacts) -> None:
    for name, value in attrs.asdict(facts, recurse=False).items():
        if isinstance(value, frozenset | tuple):
            value = " ".join(map(str, sorted(value))) or "none"
        elif name == "tuning":
            value = f"{len(value)} tuned problems"
        print(textwrap.fill(f"  {name:22} {value}", _WIDTH, subsequent_indent=" " * 25))


def _check_reference(engine: Engine) -> str:
    pd = cases.matmul(7, 33, 5, "f32:f32:f32")(engine, impl="generic:gemm:ref")
    rng = np.random.default_rng(0)
    values = {name: rng.integers(-9, 10, desc.dims) for name, desc in pd.args.items()}
    args: Any = {name: Memory.from_numpy(engine, values[name], pd.args[name]) for name in values}
    pd.create().execute(Stream(engine), **args)
    if wrong := np.count_nonzero(args["dst"].numpy() != values["src"] @ values["weights"]):
        raise _Fault(f"{wrong} of {values['dst'].size} values are wrong")
    return "ok"


def _usable_kernels(engine: Engine) -> dict[Kernel[Any], list[tuple[str, cases.Describe]]]:
    usable: dict[Kernel[Any], list[tuple[str, cases.Describe]]] = {}
    for label, describe in cases.checked():
        lowering = lowerings_of(describe(engine))[0]
        for kernel in lowering.selection.ranked:
            if kernel is not lowering.kernels[-1]:
                usable.setdefault(kernel, []).append((label, describe))
    return usable


def _check(engine: Engine, kernel: Kernel[Any], describe: cases.Describe) -> str:
    lowering = lowerings_of(describe(engine, impl=kernel.name))[0]
    if fault := check_afresh(engine, kernel, lowering.kernels[-1], lowering.folded):
        raise _Fault(fault)
    return "ok"


def _time(engine: Engine, describe: cases.Describe) -> str:
    pd, stream = describe(engine), Stream(engine)
    # 0x38 makes a normal number in every floating type.
    filled = {name: np.full(desc.nbytes, 0x38, np.uint8) for name, desc in pd.args.items()}
    args = {name: Memory.from_numpy(engine, filled[name]).view(pd.args[name]) for name in filled}
    primitive = pd.create()
    call = primitive.bind(**args)

    def seconds_each(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call(stream)
        stream.wait()
        return (time.perf_counter() - start) / count

    seconds_each(1)
    seconds = seconds_each(max(1, int(_TIMING_SECONDS / seconds_each(1))))
    operations = 2 * np.prod(pd.args["src"].dims) * pd.args["dst"].dims[-1]
    return f"{seconds * 1e6:9.1f} us {operations / seconds / 1e9:9.0f} GFLOP/s  {primitive.impl}"


if __name__ == "__main__":
    sys.exit(0 if examine(*sys.argv[1:]) else 1)
