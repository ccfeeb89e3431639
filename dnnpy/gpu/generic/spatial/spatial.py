"""The problems and kernels of pooling and resampling. spatial.h explains the names."""

import abc
from typing import ClassVar

import attrs

from ...._codegen.epilogue import real_literal
from ...._codegen.kernel import Grid, Launch, flat_grid
from ...._codegen.problem import MAX_INDEX, Problem
from ...._codegen.source import Source
from ...._codegen.window import Window
from ...._core.device_facts import DeviceFacts
from ...._core.extents import RUNTIME, Dims
from ..elementwise.elementwise import chunk_grid, chunks_per_item
from ..roles import OfKind


@attrs.frozen(cache_hash=True, kw_only=True)
class SpatialProblem(Problem):
    """The axes are [N, space..., C] if `by_channels`, and else [N, C, space...]. Nothing folds."""

    file: ClassVar[str]
    by_channels: bool

    @abc.abstractmethod
    def constants(self) -> dict[str, int | str]: ...

    @property
    def letters(self) -> str:
        """One for each axis."""
        space = "dhw"[5 - len(self.dst.extents) :]
        return f"n{space}c" if self.by_channels else f"nc{space}"

    def extent(self, name: str, letter: str) -> int:
        return dict(zip(self.letters, self.views[name].extents, strict=True)).get(letter, 1)

    def mergeable_axes(self) -> Dims:
        return ()


@attrs.frozen(cache_hash=True, kw_only=True)
class PoolingProblem(SpatialProblem):
    kind = "pooling"
    file = "gpu/generic/spatial/pooling.cl"
    alg: str
    window: Window
    lowest: float
    """Where a maximum starts."""

    def constants(self) -> dict[str, int | str]:
        window = self.window
        fields = {"K": window.kernel, "S": window.strides, "P": window.before, "D": window.dilation}
        flags: dict[str, int | str] = {
            "IS_MAX": self.alg == "max",
            "COUNTS_PADDING": self.alg == "avg_include_padding",
            "LOWEST": f"({real_literal(self.lowest)})",
        }
        return flags | {
            f"{field}{letter}": value
            for field, values in fields.items()
            for letter, value in zip("DHW", (*[int(field != "P")] * 2, *values)[-3:], strict=True)
        }

    @property
    def is_huge(self) -> bool:
        reach = max(0, *self.views["src"].extents) + 2 * sum(map(max, attrs.astuple(self.window)))
        return super().is_huge or reach > MAX_INDEX


@attrs.frozen(cache_hash=True, kw_only=True)
class ResamplingProblem(SpatialProblem):
    kind = "resampling"
    file = "gpu/generic/spatial/resampling.cl"
    alg: str

    def constants(self) -> dict[str, int | str]:
        pairs = [(self.extent("src", letter), self.extent("dst", letter)) for letter in "dhw"]
        is_short = all(RUNTIME not in pair and 2 * pair[0] * pair[1] < 2**32 for pair in pairs)
        before, after = pairs[-1]
        repeats = min(before, after) > 0 and 8 * before % after == 0 and before <= 8 * after
        return {
            "IS_LINEAR": self.alg == "linear",
            "CHUNK_SOURCES": 8 * before // after if repeats else 0,
            "position": "uint" if is_short else "ulong",
        }


def _source(problem: SpatialProblem, facts: DeviceFacts) -> Source[SpatialProblem]:
    source = Source(problem, facts)

    def define_extent(constant: str, name: str, letter: str) -> None:
        source.value(constant, lambda p: p.extent(name, letter))

    for letter in "dhw":
        define_extent(f"I{letter.upper()}", "src", letter)
        define_extent(f"O{letter.upper()}", "dst", letter)
    batch = source.batch_indices("dst")
    indices = dict(zip(problem.letters, (*batch, "m", "n"), strict=True))
    offset = source.offset("src", [*(f"(point).{a}" for a in problem.letters[:-1]), "j"])
    source.define(
        **problem.constants(),
        **{"SRC_OFFSET(point, j)": offset},
        BY_CHANNELS=problem.by_channels,
        DST_POINT=", ".join(indices.get(letter, "0") for letter in "ncdhw"),
    )
    return source


class SpatialVector(OfKind[SpatialProblem]):
    suffix = "vector"

    def launches(self, problem: SpatialProblem, facts: DeviceFacts) -> list[Launch]:
        source = _source(problem, facts)
        source.define(SPAN=chunks_per_item(facts))
        return [source.launch(problem.file, "spatial_vector", lambda p: chunk_grid(p, p.n, facts))]


class SpatialRef(OfKind[SpatialProblem]):
    suffix = "ref"

    def launches(self, problem: SpatialProblem, facts: DeviceFacts) -> list[Launch]:
        def grid(p: Problem) -> Grid:
            return flat_grid(p.batch * p.m * p.n, facts)

        return [_source(problem, facts).launch(problem.file, "spatial_ref", grid)]


POOLING, RESAMPLING = (
    (SpatialVector(kind), SpatialRef(kind)) for kind in ("pooling", "resampling")
)
