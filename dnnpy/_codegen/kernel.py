"""What a kernel is: a name, a check, the layouts it wants, and its launches."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import attrs

from .._core.device_facts import DeviceFacts
from .._core.extents import Dims, round_up
from .._core.memory_desc import MemoryDesc
from .._runtime.programs import ProgramText
from .problem import Problem

P = TypeVar("P", bound=Problem)

Grid = tuple[Dims, Dims]
"""The global and the local size."""

SPLIT_K = "split_k"
"""The buffer of the stream's split-K workspace; see `Source.split_k_workspace`."""

MAX_GROUPS = 2**31 - 1
"""The work-groups of one launch. Past this, NVIDIA's driver gives wrong group ids and no error."""


def _is_x86(facts: DeviceFacts) -> bool:
    return bool(facts.cpu_features & {"AuthenticAMD", "GenuineIntel"})


RUN_ON: dict[str, Callable[[DeviceFacts], bool]] = {
    "intel": lambda facts: _is_x86(facts) and "Intel" in facts.platform,
    "cpu": _is_x86,
    "nvidia": lambda facts: facts.nvidia_sm == 90 and facts.cuda_version >= (13, 0),
    "generic": lambda facts: _is_x86(facts) or facts.nvidia_sm == 90,
}
"""By family, the kinds of device on which the tests have passed; see docs/guides/devices.md."""


class Refusal(Exception):
    """Why a kernel cannot run a problem. The text names the offending value."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


@attrs.frozen(eq=False)
class Launch:
    """One kernel launch. Its callables take the problem of a call, which has no RUNTIME."""

    text: ProgramText
    entry: str
    buffers: Mapping[str, int]
    """The arguments that it takes, in order, each with the width of its elements in bits."""
    values: Sequence[Callable[[Any], int]]
    scratch: Mapping[str, Callable[[Any], int]]
    """The buffers that lie in the scratchpad, each with its size in bytes."""
    split_k_bytes: Callable[[Any], int] | None
    grid: Callable[[Any], Grid]


class Kernel(abc.ABC, Generic[P]):
    name: ClassVar[str]
    """<family>:<kind>:<name>"""
    writes_padding: ClassVar[bool] = False
    """Whether it zeroes the padding of a blocked dst. Otherwise another launch does."""
    fuses_glu: ClassVar[bool] = False
    """Whether it finishes a Glu through include/glu.h. Otherwise another launch does."""
    finds_scales: ClassVar[bool] = False
    """Whether it computes dynamic dst scales and zero points. Otherwise other launches do."""
    is_tuner_rival: ClassVar[bool] = True
    """False if, where dispatch passes it over, even one call may take minutes."""

    features: ClassVar[frozenset[str]] = frozenset()
    """Which of `Problem.features` it computes. It is not offered a problem with others."""

    @property
    def family(self) -> str:
        return self.name.partition(":")[0]

    def has_been_run(self, facts: DeviceFacts) -> bool:
        """Whether its tests have passed on such a device. If not, its first use is checked."""
        return self.family in RUN_ON and RUN_ON[self.family](facts)

    def is_emulated(self, facts: DeviceFacts) -> bool:
        """Whether plain C stands in for its instructions here. Then only `impl=` chooses it."""
        return False

    def layouts(self, problem: P, facts: DeviceFacts) -> Mapping[str, MemoryDesc]:
        """What `any` should become, by view name; the default is row-major.

        It is asked before `check`, and the answer must not depend on M.
        """
        return {}

    def check(self, problem: P, facts: DeviceFacts) -> None:
        """Raises Refusal if the kernel cannot run the problem, in which no layout is `any`."""

    def drawback(self, problem: P, facts: DeviceFacts) -> str | None:
        """Why a later kernel in the list is faster here, though this one accepts the problem."""
        return None

    @abc.abstractmethod
    def launches(self, problem: P, facts: DeviceFacts) -> Sequence[Launch]: ...


def flat_grid(items: int, facts: DeviceFacts) -> Grid:
    """One work-item each, rounded up to whole work-groups."""
    group = min(128, facts.max_work_group)
    return (round_up(items, group),), (group,)
