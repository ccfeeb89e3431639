"""Runs a kernel's launches on random arguments, on a stream and in buffers of its own."""

from collections.abc import Sequence

import numpy as np

from ...._codegen.problem import Problem
from ...._core import host_layout
from ...._runtime.engine import Engine, backend_of
from ...._runtime.memory import Memory, placement_of, storage_bytes
from ...._runtime.stream import Stream, queue_of, run
from ..call import Call
from ..plan import Step, scratch_layout
from ..primitive import Built, sized_launches, split_k_bytes
from .samples import Array, sample

_GUARD_BYTES, _GUARD = 4096, 0xFF
"""Round every tensor. As a floating value of most types it is a NaN, which shows if it is read."""


class Trespass(Exception):
    """A kernel wrote where it must not."""


def results(engine: Engine, name: str, steps: Sequence[Step], problem: Problem) -> dict[str, Array]:
    """The outputs, by view name. Every trial of one problem starts from the same values."""
    backend, rng = backend_of(engine), np.random.default_rng(0)
    programs = [backend.trial_programs.get(step.launch.text) for step in steps]
    functions = [p.function(step.launch.entry) for p, step in zip(programs, steps, strict=True)]
    built = Built(name, list(steps), programs, functions)

    wholes: dict[str, Memory] = {}
    memories: dict[str, Memory] = {}
    stored = problem.with_views(
        {k: v.patches[1] if v.patches else v for k, v in problem.views.items()}
    )
    for key, view in sorted(stored.views.items(), key=lambda item: not item[1].written):
        if view.argument not in memories:
            raw = np.full(storage_bytes(view.desc) + 2 * _GUARD_BYTES, _GUARD, np.uint8)
            inside = raw[_GUARD_BYTES:-_GUARD_BYTES]
            host_layout.scatter(sample(stored, key, rng), view.desc, inside, view.desc.offset0)
            whole = wholes[view.argument] = Memory.from_numpy(engine, raw)
            memories[view.argument] = whole.view(view.desc, _GUARD_BYTES)

    offsets, scratch_bytes = scratch_layout(steps, problem)
    needs = (scratch_bytes, split_k_bytes(steps, problem))
    launches = tuple(sized_launches(built, problem, offsets))
    call = Call(launches, needs if any(needs) else None, False, (), (), lambda _: None)
    slots = {argument: placement_of(memory).slot for argument, memory in memories.items()}
    stream = Stream(engine)
    run(queue_of(stream, backend), call, slots, (), memories)
    stream.wait()

    for argument, whole in wholes.items():
        after = whole.numpy()
        if (after[:_GUARD_BYTES] != _GUARD).any() or (after[-_GUARD_BYTES:] != _GUARD).any():
            raise Trespass(f"it wrote outside {argument}")
    written = {key: view for key, view in problem.views.items() if view.written}
    return {key: memories[view.argument].numpy() for key, view in written.items()}
