"""Times a descriptor's gemm kernels and their tiles, and keeps the fastest for this device."""

import functools
import itertools
import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from .._codegen.kernel import Kernel
from .._codegen.problem import GemmProblem
from .._codegen.tunable import TunableGemm, tile_key, winner_key
from .._core.device_facts import DeviceFacts
from .._core.errors import InvalidArguments, require_instance
from .._core.extents import RUNTIME
from .._core.frozen_map import FrozenMap
from .._core.memory_desc import MemoryDesc, admits, layout_of
from .._runtime import tuning
from .._runtime.engine import backend_of
from .._runtime.memory import Memory, placement_of
from .._runtime.stream import BoundPrimitive, Stream
from .base.descriptor import Descriptor, lowerings_of, with_facts
from .base.plan import main_part
from .base.primitive import Primitive

_LEAST_GAIN = 0.02
"""A smaller gain over the built-in tile may be noise."""
_WORTH_TUNING = 1.5
"""Another tile will not save a kernel that takes this many times as long as the best."""
_ROUNDS = 5
_ROUND_SECONDS = 0.002
_COLD_BYTES = 128 * 2**20
"""Weights take turns until they fill this much, as they would be cold in a real model."""
_MAX_COPIES = 16


@attrs.frozen
class Tuned:
    """What the tuner found for one problem. Times are in seconds."""

    problem: str
    tile: str
    time: float
    built_in_time: float


def tune(descriptor: Descriptor) -> list[Tuned]:
    """Finds the fastest kernel and tile for a gemm, for each range of a RUNTIME M.

    The results go into this device's tuning file, and descriptors made afterwards use them.
    The list is empty if there is nothing to choose from.
    """
    require_instance("descriptor", descriptor, Descriptor)
    engine, lowering = descriptor.engine, lowerings_of(descriptor)[0]
    if not isinstance(gemm := lowering.folded, GemmProblem):
        raise InvalidArguments(f"{descriptor!r} holds no gemm, and only gemms have tiles to tune")
    if "offsets" in gemm.views:
        raise InvalidArguments(f"{descriptor!r} cannot be tuned: its time depends on the offsets")
    if RUNTIME in (gemm.batch, gemm.n, gemm.k):
        raise InvalidArguments(f"{descriptor!r} can be tuned only if no extent but M is RUNTIME")
    tuning.read(engine.tuning_file)  # Fails now, rather than after the work.
    backend, stream, results = backend_of(engine), Stream(engine), []
    built_in = lowerings_of(_with_entries(descriptor, {}))[0]
    most = min(map(_largest_extent, descriptor.args.values()))
    extent = 0
    for variant in gemm.variants():
        if extent == most:  # The strides leave no room for the later ranges of M.
            break
        extent = min(most, _extent_for(descriptor, variant.batch * variant.rows))
        first, *others = built_in.select(variant).runnable
        rivals = [
            kernel
            for kernel in others
            if kernel.family == first.family
            and kernel.is_tuner_rival
            and kernel is not lowering.kernels[-1]
        ]
        trials = list(_trials([first, *rivals], variant, backend.facts))
        if not (rivals or isinstance(first, TunableGemm)):
            continue
        clock = functools.partial(_time_trials, descriptor, stream, extent)
        if rivals:
            leads = [trial for trial in trials if trial.is_built_in]
            times = clock(leads)
            bound = min(times) * _WORTH_TUNING
            kept = [lead.key for lead, time in zip(leads, times, strict=True) if time < bound]
            trials = [trial for trial in trials if trial.key in kept or trial is trials[0]]
        times = clock(trials)
        best = times.index(min(times)) if min(times) < times[0] * (1 - _LEAST_GAIN) else 0
        tuning.add(backend.facts, trials[best].entries)
        backend.facts = attrs.evolve(backend.facts, tuning=tuning.load(backend.facts))
        results.append(Tuned(trials[best].key, trials[best].tile, times[best], times[0]))
    return results


class _Trial(NamedTuple):
    key: str
    tile: str
    is_built_in: bool
    """Whether it is the tile that the kernel would take by itself."""
    entries: tuning.Tiles
    """What a tuning file must say to get this kernel and tile."""


def _trials(
    kernels: Sequence[Kernel[GemmProblem]], problem: GemmProblem, facts: DeviceFacts
) -> Iterator[_Trial]:
    for kernel in kernels:
        part = main_part(kernel, problem)
        key = tile_key(kernel, part)
        wins = {winner_key(k, problem): (int(k is kernel),) for k in kernels if len(kernels) > 1}
        if isinstance(kernel, TunableGemm):
            for index, tile in enumerate(kernel.candidates(part, facts)):
                yield _Trial(key, str(tile), index == 0, {**wins, key: tile})
        else:
            yield _Trial(key, "", True, wins)


def _with_entries(descriptor: Descriptor, entries: tuning.Tiles) -> Descriptor:
    facts = backend_of(descriptor.engine).facts
    return with_facts(descriptor, attrs.evolve(facts, tuning=FrozenMap(entries)))


def _time_trials(
    descriptor: Descriptor, stream: Stream, extent: int, trials: Sequence[_Trial]
) -> list[float]:
    """They take turns, so that a change of clock speed touches them all."""
    copies = list(_arguments(descriptor, stream, extent))
    contenders = []
    for trial in trials:
        steered = _with_entries(descriptor, trial.entries)
        primitive = Primitive(steered, is_lazy=True)
        scratchpad = steered.args.get("scratchpad")
        own = {"scratchpad": Memory(steered.engine, scratchpad)} if scratchpad else {}
        contenders.append([primitive.bind(**args, **own) for args in copies])
    once = min(_time(stream, calls, len(calls)) for calls in contenders)
    count = math.ceil(_ROUND_SECONDS / once)
    rounds = [[_time(stream, calls, count) for calls in contenders] for _ in range(_ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def _time(stream: Stream, calls: Sequence[BoundPrimitive], count: int) -> float:
    stream.wait()
    start = time.perf_counter()
    for call in itertools.islice(itertools.cycle(calls), count):
        call(stream)
    stream.wait()
    return (time.perf_counter() - start) / count


def _arguments(descriptor: Descriptor, stream: Stream, extent: int) -> Iterator[Mapping[str, Any]]:
    descs = {name: desc for name, desc in descriptor.args.items() if name != "scratchpad"}
    descs = {name: _concrete(desc, extent) for name, desc in descs.items()}
    shared = {name: _filled(stream, desc) for name, desc in descs.items()}
    yield shared
    weights = {name: desc for name, desc in descs.items() if name.startswith("weights")}
    nbytes = sum(desc.nbytes for desc in weights.values())
    for _ in range(min(_MAX_COPIES - 1, _COLD_BYTES // max(nbytes, 1))):
        yield shared | {name: _filled(stream, desc) for name, desc in weights.items()}


def _extent_for(descriptor: Descriptor, rows: int) -> int:
    """The RUNTIME extent that gives the gemm this many rows."""
    output = descriptor.args[descriptor.outputs[0]].dims
    return max(1, rows // math.prod(e for e in output[:-1] if e != RUNTIME))


def _largest_extent(desc: MemoryDesc) -> int:
    """How far the first RUNTIME axis can grow before it reaches the next stride."""
    if RUNTIME not in desc.dims:
        return sys.maxsize
    axis = desc.dims.index(RUNTIME)
    step, others = desc.strides[axis], enumerate(zip(desc.dims, desc.strides, strict=True))
    outer = (stride for i, (dim, stride) in others if i != axis and dim != 1)
    return min((stride // step for stride in outer if 0 < step <= stride), default=sys.maxsize)


def _concrete(desc: MemoryDesc, extent: int) -> MemoryDesc:
    """The first RUNTIME axis gets `extent`, and any other 1. Known strides are kept."""
    if not layout_of(desc).is_runtime:
        return desc
    extents = itertools.chain([extent], itertools.repeat(1))
    dims = [next(extents) if dim == RUNTIME else dim for dim in desc.dims]
    dense = MemoryDesc(dims, desc.dtype, desc.tag)
    if admits(desc, dense):
        return dense
    strides = list(desc.strides)
    for axis in sorted(range(len(dims)), key=lambda axis: dense.strides[axis]):
        if strides[axis] == RUNTIME:  # Just outside all that is placed so far.
            strides[axis] = max(1, *(d * s for d, s in zip(dims, strides, strict=True)))
    return MemoryDesc(dims, desc.dtype, strides=strides)


@functools.cache
def _ordinary_bytes() -> np.typing.NDArray[np.uint8]:
    """In every floating type they are normal numbers, since others can change the speed."""
    signs_and_low_bits = np.random.default_rng(0).integers(0, 256, 2**16) & 0x83
    return (signs_and_low_bits | 0x38).astype(np.uint8)


def _filled(stream: Stream, desc: MemoryDesc) -> Memory:
    memory = Memory(stream.engine, desc)
    buffer = placement_of(memory).buffer
    backend_of(stream.engine).upload(buffer, np.resize(_ordinary_bytes(), buffer.size))
    return memory
