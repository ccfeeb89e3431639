"""A compiled primitive."""

import abc
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import attrs

from ..._codegen.kernel import MAX_GROUPS
from ..._codegen.problem import Problem
from ..._core.errors import InvalidArguments, Unimplemented
from ..._core.frozen_map import FrozenMap
from ..._core.memory_desc import MemoryDesc
from ..._runtime.engine import backend_of
from ..._runtime.failures import BuildError, ForkState
from ..._runtime.interface import Buffer, Event, Storage
from ..._runtime.memory import Memory, check_storable, memory_over, placement_of, storage_bytes
from ..._runtime.programs import Function, Program, ProgramText
from ..._runtime.stream import BoundCall, BoundPrimitive, Events, Stream, queue_of, run
from ..._runtime.verbose import warn
from .address_call import AddressCall
from .arguments import check_arguments, check_overlap, number_slot
from .cache_blob import read_blob, write_blob
from .call import Call, SizedLaunch
from .dispatch import Selection
from .lowering import Lowering
from .plan import Step, plan, scratch_layout
from .side_views import Descs

if TYPE_CHECKING:
    from .descriptor import Descriptor

_REMEMBERED_CALLS = 512


class Settled(NamedTuple):
    """What checking and dispatch have made of a descriptor's arguments."""

    lowerings: tuple[Lowering, ...]
    args: FrozenMap[MemoryDesc]
    outputs: tuple[str, ...]
    numbers: frozenset[str]
    """The arguments that may be given as numbers."""


class Described(abc.ABC):
    """What a primitive asks of its descriptor."""

    _state: Settled
    _in_place: ClassVar[tuple[str, ...]] = ()
    """The inputs that may be the very same memory as an output, beside post-op operands."""
    _check_call: Callable[[Mapping[str, Any]], None] | None = None
    """A method, if any, that checks the numbers of each call once their types are known good."""

    @abc.abstractmethod
    def _actual_problems(self, descs: Descs) -> Sequence[Any]:
        """The problems of a call whose tensors are `descs`."""

    @abc.abstractmethod
    def _log_execution(self, impl: str, descs: Descs, seconds: float) -> None: ...


class Built(NamedTuple):
    impl: str
    steps: list[Step]
    programs: list[Program]
    functions: list[Function]
    selection: Selection | None = None


class Primitive:
    """Runs what its descriptor describes. One primitive serves many threads and streams."""

    def __init__(
        self, descriptor: "Descriptor", cache_blob: bytes | None = None, is_lazy: bool = False
    ) -> None:
        ForkState.check()
        self.descriptor, settled = descriptor, descriptor._state
        self._check_call = descriptor._check_call
        self._backend = backend_of(descriptor.engine)
        self._built: dict[Problem, Built] = {}
        self._calls: dict[tuple[Any, ...], Call] = {}
        args = settled.args
        self._outputs = (*settled.outputs, *(("scratchpad",) if "scratchpad" in args else ()))
        self._in_place = {*descriptor._in_place, *(n for n in args if n.startswith("post_op_"))}
        self._unbuildable: set[tuple[ProgramText, ...]] = set()
        binaries, origin = ({}, "") if cache_blob is None else read_blob(cache_blob)
        for lowering in () if is_lazy else settled.lowerings:
            first_tries = {each: _first_try(lowering, each) for each in lowering.folded.variants()}
            if not binaries:
                texts = (step.launch.text for _, steps in first_tries.values() for step in steps)
                self._backend.programs.build_ahead(texts)
            for variant, first_try in first_tries.items():
                self._build(lowering, variant, binaries, *first_try)
            lowering.warn_if_slow(lowering.selection, lowering.folded)
        self._created = dict(self._built)
        if origin and not self._digests().keys() <= binaries.keys():
            warn(
                f"the cache blob, from {origin}, does not hold this primitive's programs for "
                f"{self._backend.facts.name}; they were built from source"
            )

    @property
    def impl(self) -> str:
        """The descriptor's kernel, or the one that took its place because it failed to build."""
        return next((built.impl for built in self._built.values()), self.descriptor.impl)

    def execute(self, stream: Stream, wait_for: Events = None, **args: Any) -> Event:
        """Queues the work, after the events in `wait_for`. What it returns covers all of it."""
        if not args and isinstance(wait_for, Mapping):
            raise InvalidArguments("tensors go by name, unlike in oneDNN: execute(stream, **args)")
        call, slots, written = self._checked(args)
        return run(queue_of(stream, self._backend), call, slots, written, args, wait_for)

    def bind(self, **args: Any) -> BoundPrimitive:
        """Checks the arguments once. The result is called with a stream, and only enqueues."""
        return BoundPrimitive(self._backend, BoundCall(*self._checked(args), args))

    def bind_addresses(self, **args: Any) -> AddressCall:
        """Like `bind`, but for each argument given as a MemoryDesc, the call takes an address."""
        engine, _ = self.descriptor.engine, self._backend.dlpack_device
        described = {name: desc for name, desc in args.items() if isinstance(desc, MemoryDesc)}
        for name, desc in described.items():
            check_storable(engine, desc)
            args[name] = memory_over(engine, desc, Buffer(None, storage_bytes(desc), Storage()), 0)
        call, slots, _ = self._checked(args)
        written = [placement_of(args[n]).storage for n in call.written if n not in described]
        return AddressCall(self._backend, BoundCall(call, slots, written, args), described)

    def cache_blob(self) -> bytes:
        """The compiled programs, for `descriptor.create(cache_blob=...)` in another process."""
        ForkState.check()
        binaries = {digest: program.binary() for digest, program in self._digests().items()}
        return write_blob(binaries, self._backend.facts)

    def _digests(self) -> dict[str, Program]:
        return {
            self._backend.programs.digest(step.launch.text): program
            for built in list(self._built.values())
            for step, program in zip(built.steps, built.programs, strict=True)
        }

    def _checked(self, args: dict[str, Any]) -> tuple[Call, dict[str, Any], list[Storage]]:
        """The call for these shapes, each argument's Slot, and the storages that it writes."""
        parts, slots, storages = [*args], {}, set()
        for name, value in args.items():
            if isinstance(value, Memory):
                place = placement_of(value)
                parts.append(place.key)
                slots[name] = place.slot
                storages.add(place.storage)
            else:
                parts.append("")
        call = self._calls.get(key := tuple(parts))
        if call is None:
            if len(self._calls) >= _REMEMBERED_CALLS:
                self._calls, self._built = {}, dict(self._created)
            call = self._calls[key] = self._prepare(args)
        for name, dtype in call.numbers:
            slots[name] = number_slot(name, dtype, args[name])
        if call.has_own_scratchpad:  # In bytes, whatever its type.
            handle, first = slots["scratchpad"]
            slots["scratchpad"] = handle, first * args["scratchpad"].desc.dtype.bits // 8
        if len(storages) + len(call.numbers) < len(args):
            check_overlap(args, self._outputs, self._in_place)
        if self._check_call:
            self._check_call(args)
        written = []
        for name in call.written:
            written.append(placement_of(args[name]).storage)
        return call, slots, written

    def _prepare(self, args: Mapping[str, Any]) -> Call:
        ForkState.check()
        descriptor, settled = self.descriptor, self.descriptor._state
        descs = check_arguments(self._backend, settled.args, self._outputs, settled.numbers, args)
        places = {name: placement_of(v) for name, v in args.items() if isinstance(v, Memory)}
        misaligned = {name for name, place in places.items() if not place.aligned}
        launches: list[SizedLaunch] = []
        impls, scratch_bytes, split_bytes = [], 0, 0
        for lowering, actual in zip(
            settled.lowerings, descriptor._actual_problems(descs), strict=True
        ):
            if misaligned:
                actual = _with_misaligned(actual, misaligned)
            if actual.is_empty:
                continue
            compiled, actual = lowering.route(actual)
            built = self._built.get(compiled) or self._build(
                lowering, compiled, {}, *_first_try(lowering, compiled)
            )
            if built.selection:
                lowering.warn_if_slow(built.selection, actual)
            offsets, size = scratch_layout(built.steps, actual)
            launches += sized_launches(built, actual, offsets)
            impls.append(built.impl)
            scratch_bytes = max(scratch_bytes, size)
            split_bytes = max(split_bytes, split_k_bytes(built.steps, actual))
        impl = impls[0] if impls else descriptor.impl
        has_own = "scratchpad" in places.keys() - misaligned
        has_own = has_own and descs["scratchpad"].nbytes >= scratch_bytes
        needs = (0 if has_own else scratch_bytes, split_bytes)
        return Call(
            tuple(launches),
            needs if any(needs) else None,
            has_own,
            tuple((name, descs[name].dtype) for name in args if name not in places),
            (*self._outputs, *(name for name, place in places.items() if place.buffer.is_borrowed)),
            lambda seconds: descriptor._log_execution(impl, descs, seconds),
        )

    def _build(
        self,
        lowering: Lowering,
        problem: Problem,
        binaries: Mapping[str, bytes],
        selection: Selection,
        steps: list[Step],
    ) -> Built:
        """Compiles the best kernel that the driver will build. `steps` are the first one's."""
        cache, facts = self._backend.programs, lowering.policy.facts
        for kernel in selection.runnable:
            is_spare = kernel is not selection.runnable[0]
            if is_spare and (
                fault := lowering.policy.fault(lowering.kernels, kernel, selection.problem)
            ):
                if kernel is selection.runnable[-1]:
                    raise Unimplemented(f"no kernel is left. {kernel.name}: {fault}")
                continue
            if is_spare:
                steps = plan(kernel, problem, facts)
            texts = tuple(step.launch.text for step in steps)
            if texts in self._unbuildable and kernel is not selection.runnable[-1]:
                continue
            try:
                programs = [
                    cache.get(text, binaries.get(cache.digest(text)) if binaries else None)
                    for text in texts
                ]
                functions = [
                    program.function(step.launch.entry)
                    for program, step in zip(programs, steps, strict=True)
                ]
            except BuildError as error:
                if kernel is selection.runnable[-1]:
                    raise
                self._unbuildable.add(texts)
                warn(f"{kernel.name} failed to build, and is passed over: {error.first_error}")
                continue
            built = self._built[problem] = Built(kernel.name, steps, programs, functions, selection)
            break
        return built


def _first_try(lowering: Lowering, problem: Problem) -> tuple[Selection, list[Step]]:
    selection = lowering.selection if problem is lowering.folded else lowering.select(problem)
    return selection, plan(selection.runnable[0], problem, lowering.policy.facts)


def sized_launches(
    built: Built, actual: Problem, offsets: Mapping[str, int]
) -> Iterator[SizedLaunch]:
    for (launch, part), function in zip(built.steps, built.functions, strict=True):
        problem = part(actual)
        global_size, local_size = launch.grid(problem)
        groups = math.prod(global_size) // math.prod(local_size)
        if groups > MAX_GROUPS:
            raise Unimplemented(
                f"{built.impl} needs {groups} work-groups for this call, and the limit is "
                f"{MAX_GROUPS}: split the call, or choose another kernel with impl="
            )
        if groups:
            count = len(launch.buffers) + len(launch.values)
            yield SizedLaunch(
                function.with_grid(global_size, local_size, len(launch.buffers), count),
                tuple(launch.buffers),
                struct.Struct(f"={count}q").pack,
                tuple(value(problem) for value in launch.values),
                {name: (offsets[name], launch.buffers[name]) for name in launch.scratch},
            )


def split_k_bytes(steps: Sequence[Step], actual: Problem) -> int:
    sizes = (launch.split_k_bytes(part(actual)) for launch, part in steps if launch.split_k_bytes)
    return max(sizes, default=0)


def _with_misaligned(problem: Problem, arguments: set[str]) -> Problem:
    return problem.with_views(
        {
            name: attrs.evolve(view, aligned=False) if view.argument in arguments else view
            for name, view in problem.views.items()
        }
    )
