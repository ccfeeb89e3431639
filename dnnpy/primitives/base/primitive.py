"""A compiled primitive."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import pyopencl as cl

from ..._codegen.kernel import MAILBOX, MAX_GROUPS
from ..._codegen.problem import Problem
from ..._core.errors import InvalidArguments, Unimplemented
from ..._runtime.engine import Stream, require_instance
from ..._runtime.memory import Memory
from ..._runtime.opencl.devices import ForkState, device_errors
from ..._runtime.opencl.launch import LAUNCH_LOCK, launch_arguments
from ..._runtime.programs import BuildError, ProgramText
from ..._runtime.verbose import verbose, warn
from .arguments import check_arguments, check_overlap, number_slot
from .bound import BoundPrimitive
from .cache_blob import read_blob, write_blob
from .call import Call, Events, KernelPool, SizedLaunch, as_events, launch_error, packer
from .lowering import Lowering
from .plan import Step, plan, scratch_layout

if TYPE_CHECKING:
    from .descriptor import Descriptor

_REMEMBERED_CALLS = 512


class _Built(NamedTuple):
    impl: str
    steps: list[Step]
    programs: list[cl.Program]
    kernels: list[KernelPool]


class Primitive:
    """Runs what its descriptor describes. One primitive serves many threads and streams."""

    def __init__(self, descriptor: "Descriptor", cache_blob: bytes | None = None) -> None:
        self.descriptor = descriptor
        self._engine = engine = descriptor.engine
        self._built: dict[Problem, _Built] = {}
        self._calls: dict[tuple[Any, ...], Call] = {}
        args = descriptor.args
        self._outputs = (*descriptor.outputs, *(("scratchpad",) if "scratchpad" in args else ()))
        self._in_place = {*descriptor._in_place, *(n for n in args if n.startswith("post_op_"))}
        self._check_call = descriptor._check_call
        self._unbuildable: set[tuple[ProgramText, ...]] = set()
        binaries, origin = ({}, "") if cache_blob is None else read_blob(cache_blob)
        with device_errors("creating a primitive"):
            for lowering in descriptor._state.lowerings:
                for variant in lowering.folded.variants():
                    self._build(lowering, variant, binaries)
        self._created = dict(self._built)
        if origin and not self._digests().keys() <= binaries.keys():
            warn(
                f"the cache blob, from {origin}, does not hold this primitive's programs for "
                f"{engine._facts.name}; they were built from source"
            )

    @property
    def impl(self) -> str:
        """The descriptor's kernel, or the one that took its place because it failed to build."""
        return next(iter(self._built.values())).impl

    def execute(self, stream: Stream, wait_for: Events = None, **args: Any) -> cl.Event:
        """Queues the work, after the events in `wait_for`. The event returned covers all of it."""
        call, slots = self._checked(args)
        if stream.__class__ is not Stream or stream.engine is not self._engine:
            self._check_stream(stream)
        if ForkState.unusable:
            ForkState.check()
        events = None if wait_for is None else as_events(wait_for, self._engine.context)
        scratchpad = args.get("scratchpad")
        with LAUNCH_LOCK:
            try:
                if call.launches and stream._launch and not verbose.profile_exec:
                    event = call.enqueue(stream, slots, scratchpad, events)
                else:
                    ready = call.set_up(stream, slots, scratchpad)
                    event = call.enqueue_carefully(stream, ready, events)
                for name in call.recorded:
                    storage = args[name]._storage
                    if stream._id not in storage.writes:
                        storage.unfinished_writes()
                    storage.writes[stream._id] = event
            except cl.Error as error:
                raise launch_error(error) from error
        return event

    def bind(self, **args: Any) -> BoundPrimitive:
        """Checks the arguments once. The result is called with a stream, and only enqueues."""
        return BoundPrimitive(*self._checked(args), args, self._check_stream)

    def cache_blob(self) -> bytes:
        """The compiled programs, for `descriptor.create(cache_blob=...)` in another process."""
        programs = self._engine._programs
        with device_errors("reading a program's binary"):
            binaries = {key: programs.binary(value) for key, value in self._digests().items()}
        return write_blob(binaries, self._engine._facts)

    def _digests(self) -> dict[str, cl.Program]:
        return {
            self._engine._programs.digest(step.launch.text): program
            for built in list(self._built.values())
            for step, program in zip(built.steps, built.programs, strict=True)
        }

    def _checked(self, args: dict[str, Any]) -> tuple[Call, dict[str, Any]]:
        """The call for these shapes, and the arguments with a Slot in place of each number."""
        parts, storages = [*args], set()
        for value in args.values():
            if isinstance(value, Memory):
                parts.append(value._key)
                storages.add(value._storage)
            else:
                parts.append("")
        call = self._calls.get(key := tuple(parts))
        if call is None:
            if len(self._calls) >= _REMEMBERED_CALLS:
                self._calls, self._built = {}, dict(self._created)
            call = self._calls[key] = self._prepare(args)
        slots = args
        if call.numbers:
            slots = args | {n: number_slot(n, dtype, args[n]) for n, dtype in call.numbers}
        if len(storages) + len(call.numbers) < len(args):
            check_overlap(args, self._outputs, self._in_place)
        if self._check_call:
            self._check_call(args)
        return call, slots

    def _prepare(self, args: Mapping[str, Any]) -> Call:
        descriptor, state = self.descriptor, self.descriptor._state
        descs = check_arguments(self._engine, state.args, self._outputs, state.numbers, args)
        misaligned = {n for n, value in args.items() if not getattr(value, "_aligned", True)}
        routed = []
        for lowering, actual in zip(
            state.lowerings, descriptor._actual_problems(descs), strict=True
        ):
            if misaligned:
                actual = _with_misaligned(actual, misaligned)
            if not actual.is_empty:
                compiled, actual = lowering.route(actual)
                with device_errors("creating a kernel"):
                    routed.append((self._build(lowering, compiled, {}), actual))
        launches: list[SizedLaunch] = []
        scratch_bytes = 0
        for built, actual in routed:
            offsets, size = scratch_layout(built.steps, actual)
            scratch_bytes = max(scratch_bytes, size)
            launches += _sized_launches(built, actual, offsets)
        impl = routed[0][0].impl if routed else descriptor.impl
        memories = {name: value for name, value in args.items() if isinstance(value, Memory)}
        borrowed = [name for name, memory in memories.items() if memory._region.is_borrowed]
        engine = self._engine

        def log(milliseconds: float) -> None:
            engine._log(descriptor._kind, f"exec,{descriptor._info(impl, descs)},{milliseconds:g}")

        return Call(
            tuple(launches),
            scratch_bytes,
            any(launch.scratch or MAILBOX in launch.names for launch in launches),
            tuple((name, descs[name].dtype) for name in args if name not in memories),
            (*self._outputs, *borrowed),
            log,
        )

    def _build(self, lowering: Lowering, problem: Problem, binaries: Mapping[str, bytes]) -> _Built:
        """Compiles the best kernel that the driver will build."""
        if built := self._built.get(problem):
            return built
        cache, facts = self._engine._programs, lowering.policy.facts
        selection = lowering.selection if problem is lowering.folded else lowering.select(problem)
        for kernel in selection.runnable:
            steps = plan(kernel, problem, facts)
            texts = tuple(step.launch.text for step in steps)
            if texts in self._unbuildable and kernel is not selection.runnable[-1]:
                continue
            try:
                programs = [
                    cache.get(text, binaries.get(cache.digest(text)) if binaries else None)
                    for text in texts
                ]
                kernels = [
                    KernelPool(program, step.launch.entry)
                    for program, step in zip(programs, steps, strict=True)
                ]
            except BuildError as error:
                if kernel is selection.runnable[-1]:
                    raise
                self._unbuildable.add(texts)
                warn(f"{kernel.name} failed to build, and is passed over: {error.first_error}")
                continue
            built = self._built[problem] = _Built(kernel.name, steps, programs, kernels)
            break
        assert built
        return built

    def _check_stream(self, stream: Stream) -> None:
        require_instance("stream", stream, Stream)
        engine = self._engine
        if stream.engine.context != engine.context or stream.engine.device != engine.device:
            raise InvalidArguments(f"stream belongs to another context or device than {engine}")


def _sized_launches(
    built: _Built, actual: Problem, offsets: Mapping[str, int]
) -> Iterator[SizedLaunch]:
    for (launch, part), kernels in zip(built.steps, built.kernels, strict=True):
        problem = part(actual)
        global_size, local_size = launch.grid(problem)
        groups = math.prod(global_size) // math.prod(local_size)
        if groups > MAX_GROUPS:
            raise Unimplemented(
                f"{built.impl} needs {groups} work-groups for this call, and the limit is "
                f"{MAX_GROUPS}: split the call, or choose another kernel with impl="
            )
        if groups:
            yield SizedLaunch(
                kernels,
                global_size,
                local_size,
                launch_arguments(kernels.shared, global_size, local_size),
                tuple(launch.buffers),
                packer(len(launch.buffers) + len(launch.values)),
                tuple(value(problem) for value in launch.values),
                {name: (offsets[name], launch.buffers[name]) for name in launch.scratch},
            )


def _with_misaligned(problem: Problem, arguments: set[str]) -> Problem:
    return problem.with_views(
        {
            name: attrs.evolve(view, aligned=False) if view.argument in arguments else view
            for name, view in problem.views.items()
        }
    )
