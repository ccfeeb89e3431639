"""The CPU's attention kernels: two for any types and layouts, and two for bf16's instructions."""

import abc
from collections.abc import Mapping
from typing import ClassVar

import attrs

from ..._codegen.attention_problem import AttentionProblem
from ..._codegen.attention_tiles import Tiling, check_tileable
from ..._codegen.kernel import Kernel, Launch, require
from ..._core.device_facts import DeviceFacts
from ..._core.dtypes import DType
from ..._core.extents import round_up
from ..gemm.tiles import compiles_natively, has_runs, lacks, lanes

_TILES_PER_CORE = 4
_MIN_SPLIT_KEYS = 256
_MAX_DECODE_ROWS = 8
_MAX_PANEL_FLOATS = 2**15
"""Of a tile's queries and sums, which lie on the stack and should stay in L2."""


class _CpuAttention(Kernel[AttentionProblem]):
    file: ClassVar[str]
    constants: ClassVar[Mapping[str, int | str]] = {"PACKING": 1}

    @abc.abstractmethod
    def tile(self, problem: AttentionProblem, facts: DeviceFacts) -> tuple[int, int]:
        """Rows and keys."""

    def widened(self, facts: DeviceFacts) -> DeviceFacts:
        """An emulation has the instruction's lanes, whatever the CPU's are."""
        return attrs.evolve(facts, vector_width=16) if self.is_emulated(facts) else facts

    def check(self, problem: AttentionProblem, facts: DeviceFacts) -> None:
        require(facts.kind == "cpu", f"the device is of kind {facts.kind!r}, not a CPU")
        check_tileable(problem, facts)

    def launches(self, problem: AttentionProblem, facts: DeviceFacts) -> list[Launch]:
        is_emulated, facts = self.is_emulated(facts), self.widened(facts)
        rows, keys = self.tile(problem, facts)
        resident = _TILES_PER_CORE * facts.compute_units
        tiling = Tiling(
            rows=rows,
            keys=keys,
            threads=1,
            resident=resident,
            min_split_keys=_MIN_SPLIT_KEYS,
            last_split_combines=compiles_natively(facts),
        )
        source = tiling.source(problem, facts)
        source.define(LANES=lanes(facts), NATIVE_CODE=compiles_natively(facts), **self.constants)
        source.define(EMULATED=is_emulated)
        for name in ("query", "key", "value"):
            source.define(**{f"{name}_has_runs": _loads_vectors(problem, name, facts)})
        return tiling.launches(source, problem, facts, self.file)


class CpuDecode(_CpuAttention):
    name = "cpu:sdpa:decode"
    file = "cpu/attention/decode.cl"

    def drawback(self, problem: AttentionProblem, facts: DeviceFacts) -> str | None:
        if problem.rows > lanes(facts):
            return f"{problem.rows} rows share each key, which is enough to fill vectors"
        return None

    def tile(self, problem: AttentionProblem, facts: DeviceFacts) -> tuple[int, int]:
        return min(problem.rows, _MAX_DECODE_ROWS), lanes(facts)


class CpuBlocked(_CpuAttention):
    name = "cpu:sdpa:blocked"
    file = "cpu/attention/blocked.cl"

    def tile(self, problem: AttentionProblem, facts: DeviceFacts) -> tuple[int, int]:
        most = min(128, _MAX_PANEL_FLOATS // (problem.head_size + problem.n))
        return round_up(min(problem.rows, most), 2 * lanes(facts)), 64


class _CpuBf16(CpuBlocked):
    def is_emulated(self, facts: DeviceFacts) -> bool:
        return lacks(facts, self.name.rpartition(":")[2])

    def check(self, problem: AttentionProblem, facts: DeviceFacts) -> None:
        super().check(problem, facts)
        for name in ("query", "key", "value"):
            dtype, parameters = problem.views[name].dtype, (f"{name}_scales", f"{name}_zero_points")
            require(dtype == DType.bf16, f"{name} is {dtype}, not bf16")
            require(problem.views.keys().isdisjoint(parameters), f"{name} is quantized")


class CpuAmx(_CpuBf16):
    name = "cpu:sdpa:amx_bf16"
    constants: ClassVar = {"PACKING": 2, "AMX": True, "TILE_DOT": '"tdpbf16ps"'}


class CpuAvx512Bf16(_CpuBf16):
    name = "cpu:sdpa:avx512_bf16"
    constants: ClassVar = {"PACKING": 2, "AMX": False}


def _loads_vectors(problem: AttentionProblem, name: str, facts: DeviceFacts) -> bool:
    """Whether one load and one scale give a vector of real values."""
    scales = problem.views.get(f"{name}_scales")
    return (
        has_runs(problem.views[name], 3, facts)
        and f"{name}_zero_points" not in problem.views
        and not (scales and scales.varies(3) and scales.groups[3] % lanes(facts))
    )
