"""Times every tile of a descriptor's gemm kernel, and keeps the fastest for this kind of device."""

import functools
import itertools
import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from .._codegen.problem import GemmProblem
from .._codegen.tunable import TunableGemm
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
    """Finds the fastest tile for a matmul or fully connected layer, for each range of a RUNTIME M.

    The results go into this device's tuning file, and descriptors made afterwards use them.
    The list is empty if the kernel has no tiles to choose from.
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
    most = min(map(_largest_extent, descriptor.args.values()))
    extent = 0
    for variant in gemm.variants():
        if extent == most:  # The strides leave no room for the later ranges of M.
            break
        kernel = lowering.select(variant).ranked[0]
        problem = main_part(kernel, variant)
        extent = min(most, _extent_for(descriptor, problem.batch * problem.rows))
        if not isinstance(kernel, TunableGemm):
            continue
        key = kernel.tuning_key(problem)
        tiles = kernel.candidates(problem, backend.facts)
        times = _time_tiles(descriptor, stream, extent, key, tiles)
        best = times.index(min(times)) if min(times) < times[0] * (1 - _LEAST_GAIN) else 0
        tuning.add(backend.facts, {key: tiles[best]})
        backend.facts = attrs.evolve(backend.facts, tuning=tuning.load(backend.facts))
        results.append(Tuned(key, str(tiles[best]), times[best], times[0]))
    return results


def _time_tiles(
    descriptor: Descriptor, stream: Stream, extent: int, key: str, tiles: Sequence[tuple[int, ...]]
) -> list[float]:
    """The tiles take turns, so that a change of clock speed touches them all."""
    copies = list(_arguments(descriptor, stream, extent))
    contenders = []
    for tile in tiles:
        facts = attrs.evolve(backend_of(descriptor.engine).facts, tuning=FrozenMap({key: tile}))
        trial = with_facts(descriptor, facts)
        primitive = Primitive(trial)
        scratchpad = trial.args.get("scratchpad")
        own = {"scratchpad": Memory(trial.engine, scratchpad)} if scratchpad else {}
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
