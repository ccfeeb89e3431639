"""What all primitive descriptors share."""

import abc
import copy
import hashlib
import os
import time
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

import attrs

from ..._codegen.problem import Problem
from ..._codegen.view import View
from ..._core.device_facts import DeviceFacts
from ..._core.dtypes import DType
from ..._core.errors import Error, InvalidArguments, require_instance
from ..._core.extents import as_integer, format_dims
from ..._core.frozen_map import FrozenMap
from ..._core.lru import LruCache
from ..._core.memory_desc import MemoryDesc, layout_of, require_desc
from ..._core.version import __version__
from ..._runtime.engine import Engine, backend_of
from ..._runtime.verbose import verbose
from ...attrs.attr import Attr
from . import verbose_info
from .argument_order import explaining_order
from .dispatch import Kernels, Policy, location_of
from .first_use.checker import checker_for
from .lowering import Lowering
from .primitive import Described, Primitive, Settled
from .side_views import Descs

Work = Sequence[tuple[Kernels, Problem]]
"""The problems that a primitive runs, in order, each with the kernels to choose from."""


@attrs.frozen(cache_hash=True)
class _Request:
    """All that a descriptor depends on."""

    kind: type
    descs: FrozenMap[MemoryDesc]
    attr: Attr
    policy: Policy
    settings: Hashable


_settled: LruCache[tuple[_Request, Settled]] = LruCache(1024)
_cache_capacity: int | None = None


def set_primitive_cache_capacity(capacity: int) -> None:
    """How many primitives each engine keeps; 0 keeps none. It overrides the environment's."""
    global _cache_capacity
    if as_integer("capacity", capacity) < 0:
        raise InvalidArguments(f"capacity={capacity} must be at least 0")
    _cache_capacity = capacity


def get_primitive_cache_capacity() -> int:
    if _cache_capacity is not None:
        return _cache_capacity
    setting = os.environ.get("DNNPY_PRIMITIVE_CACHE_CAPACITY", "").strip() or "1024"
    if not setting.isdecimal():
        raise InvalidArguments(f"DNNPY_PRIMITIVE_CACHE_CAPACITY={setting!r} must be a count")
    return int(setting)


class Descriptor(Described):
    """A checked problem with its kernel chosen. Its programs are compiled by `create()`."""

    _kind: ClassVar[str]
    _prop_kind: ClassVar[str] = "undef"

    def __init_subclass__(cls) -> None:
        if "__init__" in vars(cls):
            cls.__init__ = explaining_order(cls.__init__)  # type: ignore[method-assign]

    def __init__(
        self,
        engine: Engine,
        descs: Mapping[str, MemoryDesc | None],
        attr: Attr | None,
        impl: str | None,
        settings: Hashable = (),
    ) -> None:
        """`settings` holds whatever else the subclass's hooks depend on."""
        require_instance("engine", engine, Engine)
        self.engine = engine
        try:
            self.attr = Attr() if attr is None else attr
            require_instance("attr", self.attr, Attr)
            if not isinstance(impl, str | None):
                raise InvalidArguments(f"impl={impl!r} must be a string")
            self._given = FrozenMap(
                (name, require_desc(name, desc))
                for name, desc in descs.items()
                if not (name.endswith("bias") and _is_absent(desc))
            )
            policy = Policy.from_environment(backend_of(engine).facts, impl, checker_for(engine))
            request = _Request(type(self), self._given, self.attr, policy, settings)
            # Equal descriptors share one request, so the primitive cache finds it by identity.
            known = _settled.get(request) or _settled.put(request, (request, self._settle(policy)))
            self._request, self._state = known
        except Error as error:
            if verbose.check:
                message = f"create:check,{self._kind},{error},{location_of(error)}"
                backend_of(engine).log(self._kind, message)
            raise
        if verbose.dispatch:
            self._log_dispatch()

    @abc.abstractmethod
    def _views(self, descs: Descs) -> dict[str, View]:
        """Validates `descs`, and returns a view of every argument in the caller's own axes.

        With RUNTIME values it is asked again for each new shape, given all of that call's descs.
        """

    @abc.abstractmethod
    def _work(self, views: Mapping[str, View]) -> Work: ...

    def _argument_desc(self, argument: str, resolved: MemoryDesc) -> MemoryDesc:
        """Undoes `_work`'s change of axes for an `any` tensor, now that it has a layout."""
        return resolved

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        """The last two fields of a verbose line: auxiliary, and the problem as benchdnn has it."""
        return "", format_dims(descs[self.outputs[0]].dims)

    @property
    def args(self) -> Mapping[str, MemoryDesc]:
        """Every tensor that `execute` needs, outputs too, with `any` resolved."""
        return self._state.args

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names in `args` that the primitive writes."""
        return self._state.outputs

    @property
    def impl(self) -> str:
        """The chosen kernel, as <family>:<kind>:<name>. With a RUNTIME M, the one for M = 1."""
        return self._state.lowerings[0].impl

    @property
    def impls(self) -> list[str]:
        """All kernels that accept the problem, best first."""
        return [kernel.name for kernel in self._state.lowerings[0].selection.ranked]

    @property
    def cache_blob_id(self) -> str:
        """A key under which to store this primitive's cache blob."""
        facts, settings = backend_of(self.engine).facts, self._request.settings
        identity = (__version__, self._info(self.impl), self.attr, self.args, settings)
        return hashlib.sha256(f"{identity}{facts.name}{facts.driver}".encode()).hexdigest()

    def explain(self) -> str:
        """Each fold tried and each kernel passed over, with the reason."""
        device = backend_of(self.engine).facts.name
        lines = [f"{self._kind} {self._problem_text(self.args)[1]} on {device}"]
        for lowering in self._state.lowerings:
            lines += (f"  {line}" for line in lowering.explanation())
        return "\n".join(lines)

    def create(self, cache_blob: bytes | None = None) -> Primitive:
        """Compiles the primitive, unless a cache or `cache_blob` has its programs."""
        start = time.perf_counter()
        engine, primitives = self.engine, backend_of(self.engine).primitives
        primitives.resize(get_primitive_cache_capacity())
        primitive: Primitive | None = None
        if cache_blob is None:
            primitive = primitives.get(self._request)
        outcome = "cache_hit"
        if primitive is None:
            compiled, built = engine.programs_compiled, engine.programs_built
            primitive = primitives.put(self._request, Primitive(self, cache_blob))
            outcome = "kernel_cache_hit"
            if engine.programs_built > built:
                is_miss = engine.programs_compiled > compiled
                outcome = "cache_miss" if is_miss else "persistent_cache_hit"
        if verbose.profile_create:
            self._log_creation(outcome, (time.perf_counter() - start) * 1000)
        return primitive

    def create_lazily(self) -> Primitive:
        """Like `create`, but each program is compiled by the first call or bind that needs it."""
        return Primitive(self, is_lazy=True)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._problem_text(self.args)[1]}: {self.impl}>"

    def _settle(self, policy: Policy) -> Settled:
        views = self._views(self._given)
        for view in views.values():
            _check_view(view)
        lowerings: list[Lowering] = []
        args = {view.argument: view.desc for name, view in views.items() if name == view.argument}
        for kernels, problem in self._work(views):
            is_main = not lowerings or kernels is lowerings[0].kernels
            own_policy = policy if is_main else attrs.evolve(policy, impl=None)
            lowerings.append(Lowering(kernels, problem, own_policy))
            for view in lowerings[-1].problem.views.values():
                if view.argument in args and args[view.argument].is_any:
                    args[view.argument] = self._argument_desc(view.argument, view.desc)
        if self.attr.scratchpad == "user":
            size = max(lowering.scratchpad_bytes() for lowering in lowerings)
            args["scratchpad"] = MemoryDesc((size,), DType.u8)
        return Settled(
            tuple(lowerings),
            FrozenMap(args),
            tuple(view.argument for view in views.values() if view.written),
            frozenset(view.argument for view in views.values() if view.takes_number),
        )

    def _info(self, impl: str, actual: Descs | None = None) -> str:
        actual = actual or self.args
        descs = " ".join(
            verbose_info.desc_text(name, actual[name], given.is_any)
            + self._desc_suffix(name, given)
            for name, given in self._given.items()
        )
        attributes = verbose_info.attr_text(self.attr, multiple_sources=self._kind == "concat")
        fields = (
            backend_of(self.engine).facts.kind,
            self._kind,
            impl,
            self._prop_kind,
            descs,
            attributes,
        )
        return ",".join((*fields, *self._problem_text(actual)))

    def _desc_suffix(self, name: str, desc: MemoryDesc) -> str:
        return ""

    def _log_dispatch(self) -> None:
        def log(impl: str, reason: str, where: str) -> None:
            line = f"create:dispatch,{self._kind},{self._info(impl)},{reason},{where}"
            backend_of(self.engine).log(self._kind, line)

        for lowering in self._state.lowerings:
            for note in lowering.fold_notes:
                log(self.impl, f"fold: {note}", "dnnpy/primitives/base/fold.py:1")
            for kernel, reason, where in lowering.selection.passed_over:
                log(kernel.name, reason, where)

    def _log_creation(self, outcome: str, milliseconds: float, stage: str = "create") -> None:
        backend_of(self.engine).log(
            self._kind, f"{stage}:{outcome},{self._info(self.impl)},{milliseconds:g}"
        )

    def _log_execution(self, impl: str, descs: Descs, seconds: float) -> None:
        line = f"exec,{self._info(impl, descs)},{seconds * 1000:g}"
        backend_of(self.engine).log(self._kind, line)

    def _actual_problems(self, descs: Descs) -> Sequence[Any]:
        lowerings = self._state.lowerings
        if any(layout_of(desc).is_runtime for desc in self.args.values()):
            views = self._views(descs)
            for view in views.values():
                _check_view(view)
            return [problem for _, problem in self._work(views)]
        return [lowering.problem for lowering in lowerings]


def lowerings_of(descriptor: Descriptor) -> tuple[Lowering, ...]:
    return descriptor._state.lowerings


def with_facts(descriptor: Descriptor, facts: DeviceFacts) -> Descriptor:
    """The same problem, settled as if the device were so. It is not for the caches."""
    other, policy = copy.copy(descriptor), lowerings_of(descriptor)[0].policy
    is_same_device = attrs.evolve(facts, tuning=policy.facts.tuning) == policy.facts
    judge = policy.judge if is_same_device else None
    other._state = descriptor._settle(attrs.evolve(policy, facts=facts, judge=judge))
    return other


def _is_absent(desc: MemoryDesc | None) -> bool:
    """oneDNN says "no bias" with a descriptor of rank 0."""
    return desc is None or (isinstance(desc, MemoryDesc) and not desc.dims)


def _check_view(view: View) -> None:
    desc = view.desc
    if desc.dtype == DType.s64 and not view.argument.startswith(("dropout_", "indices")):
        raise InvalidArguments(f"{view.argument} is s64, which serves only for indices and seeds")
    if view.written and any(axis.repeats for axis in layout_of(desc).axes) and 0 not in desc.dims:
        raise InvalidArguments(
            f"{view.argument} has strides {desc.strides}: an output cannot have a stride of 0"
        )
    if view.written and layout_of(desc).overlaps:
        raise InvalidArguments(
            f"{view.argument} has strides {desc.strides}, which overlap for dims {desc.dims}: "
            "only an input's may"
        )
