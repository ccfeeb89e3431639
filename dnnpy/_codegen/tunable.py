"""Gemm kernels whose tile the tuner may choose, and the keys of what it finds."""

import abc
from collections.abc import Sequence
from typing import Generic, TypeVar

from .._core.device_facts import DeviceFacts
from .._core.extents import format_dims
from .kernel import Kernel
from .problem import GemmProblem

T = TypeVar("T", bound=tuple[int, ...])


class TunableGemm(Kernel[GemmProblem], Generic[T]):
    @abc.abstractmethod
    def candidates(self, problem: GemmProblem, facts: DeviceFacts) -> Sequence[T]:
        """The tiles that can run the problem, the most promising first."""

    def tile(self, problem: GemmProblem, facts: DeviceFacts) -> T:
        return self.tuned_tile(problem, facts) or self.candidates(problem, facts)[0]

    def tuned_tile(self, problem: GemmProblem, facts: DeviceFacts) -> T | None:
        if not facts.tuning or not (tuned := facts.tuning.get(self.tuning_key(problem))):
            return None
        return next((tile for tile in self.candidates(problem, facts) if tile == tuned), None)

    def tuning_key(self, problem: GemmProblem) -> str:
        return tile_key(self, problem)


def tile_key(kernel: Kernel[GemmProblem], problem: GemmProblem) -> str:
    """Stored in tuning files, so its form must not change. Post-ops do not count."""
    types = ":".join(problem.views[name].dtype for name in ("src", "weights", "dst"))
    shape = format_dims((problem.batch, problem.rows, problem.k, problem.n))
    return f"{kernel.name} {types} {shape} group={problem.k_common_group}"


def winner_key(kernel: Kernel[GemmProblem], problem: GemmProblem) -> str:
    """Its entry is [1] if the kernel beat the others, and else [0]."""
    tags = ":".join(problem.views[name].desc.tag or "strided" for name in ("src", "weights"))
    return f"{tile_key(kernel, problem)} {tags} wins"
