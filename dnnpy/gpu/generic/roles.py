"""The kernels of a problem in which many elements make one result: for GPUs, CPUs, and checks."""

from typing import ClassVar

import attrs

from ..._codegen.kernel import Kernel, P, require
from ..._core.device_facts import DeviceFacts

GROUP = 256


@attrs.frozen
class OfKind(Kernel[P]):
    """One class serves several kinds of problem, and is named for each."""

    kind: str
    suffix: ClassVar[str]

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"generic:{self.kind}:{self.suffix}"


class ByGroup(OfKind[P]):
    """Up to a work-group shares a result."""

    suffix = "group"

    def check(self, problem: P, facts: DeviceFacts) -> None:
        limit = facts.max_work_group
        require(limit >= GROUP, f"it needs work-groups of {GROUP}, and the limit is {limit}")

    def drawback(self, problem: P, facts: DeviceFacts) -> str | None:
        return "barriers are slow on a CPU" if facts.kind == "cpu" else None


class Serial(OfKind[P]):
    """One work-item takes a long run, eight columns at a time."""

    suffix = "serial"

    def check(self, problem: P, facts: DeviceFacts) -> None:
        require(facts.kind != "gpu", "it runs one work-item per group, and the device is a GPU")


def lanes_for(count: int, most: int = GROUP) -> int:
    """The least power of two that covers `count`, up to `most`."""
    return min(1 << (count - 1).bit_length(), most)
