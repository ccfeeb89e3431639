"""The launches for one set of shapes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..._codegen.kernel import SPLIT_K
from ..._core.dtypes import DType
from ..._runtime.interface import Launch, Workspace

Slot = tuple[Any, int]
"""An argument's buffer handle and first element. A number has None, and then its bits."""


class SizedLaunch(NamedTuple):
    kernel: Any
    """From `Function.with_grid`."""
    names: tuple[str, ...]
    pack: Callable[..., bytes]
    values: tuple[int, ...]
    scratch: Mapping[str, tuple[int, int]]
    """For each buffer in the scratchpad: its byte offset, and its elements' bits."""


class Call(NamedTuple):
    sized: tuple[SizedLaunch, ...]
    needs: tuple[int, int] | None
    """The bytes of each part of a stream's Workspace, if it uses one."""
    has_own_scratchpad: bool
    """Whether the argument `scratchpad` suffices, in place of the stream's."""
    numbers: tuple[tuple[str, DType], ...]
    """The arguments that are given as numbers."""
    written: tuple[str, ...]
    """The arguments whose storage must remember the call."""
    log: Callable[[float], None]

    def launches(self, slots: dict[str, Slot], workspace: Workspace | None) -> list[Launch]:
        launches: list[Launch] = []
        for kernel, names, pack, values, scratch in self.sized:
            if workspace or scratch:
                slots = slots | self._workspace_slots(slots, workspace or Workspace(), scratch)
            handles, bases = [], []
            for name in names:
                handle, base = slots[name]
                handles.append(handle)
                bases.append(base)
            launches.append((kernel, handles, pack(*bases, *values)))
        return launches

    def _workspace_slots(
        self, slots: dict[str, Slot], workspace: Workspace, scratch: Mapping[str, tuple[int, int]]
    ) -> dict[str, Slot]:
        added = {SPLIT_K: (workspace.split_k.handle, 0)} if workspace.split_k else {}
        if scratch:
            shared = workspace.scratchpad and workspace.scratchpad.handle
            handle, start = slots["scratchpad"] if self.has_own_scratchpad else (shared, 0)
            for name, (offset, bits) in scratch.items():
                added[name] = handle, (start + offset) * 8 // bits
        return added
