"""Assembles a program: constants, accessors, the epilogue, and then a kernel's .cl file."""

import functools
import importlib.resources
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Generic

from .._core.device_facts import DeviceFacts
from .._core.dtypes import DType, byte_count
from .._core.extents import RUNTIME, Dims, product
from .._runtime.programs import ProgramText
from . import accessors
from .epilogue import epilogue_source
from .kernel import SPLIT_K, Grid, Launch, P
from .patches import Patches
from .problem import GemmProblem
from .sharing import generalized
from .view import TEMPORARY_PREFIX, View

_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)
_NEUTRAL_PARAMETERS = {
    "src_scales": 1,
    "src_zero_points": 0,
    "weights_scales": 1,
    "weights_zero_points": 0,
}


class Source(Generic[P]):
    """Collects what one launch needs. It defines BATCH, M and N, and K for a gemm.

    A getter is asked twice: about the problem at hand, and, if that answer is RUNTIME, about the
    problem of each call. M always comes with the call, so that one program serves every M, and
    so do the sizes that sharing.py leaves out.
    """

    def __init__(
        self,
        problem: P,
        facts: DeviceFacts,
        tensors: Iterable[str] | None = None,
        *,
        epilogue: bool = True,
    ) -> None:
        self._problem, self._facts, self._has_epilogue = problem, facts, epilogue
        self._general = generalized(problem)
        self._constants: dict[str, str] = {}
        self._options = ["-cl-std=CL1.2"]
        if facts.exact_division:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        self._code: list[str] = []
        self._late_code: list[str] = []
        self._buffers: dict[str, int] = {}
        self._written: set[str] = set()
        self._values: dict[str, Callable[[P], int]] = {}
        self._scratch: dict[str, Callable[[P], int]] = {}
        self._split_k_bytes: Callable[[P], int] | None = None
        self.define(
            USES_F64=problem.uses_f64,
            HUGE_INDICES=problem.is_huge,
            NVIDIA_SM=facts.nvidia_sm,
            CONVERTS_FP8=facts.converts_fp8,
            **{f"TYPE_{dtype}": code for code, dtype in enumerate(DType, 1)},
        )
        self.value("BATCH", lambda p: p.batch)
        self.value("M", lambda p: p.m, per_call=True)
        self.value("N", lambda p: p.n)
        if isinstance(problem, GemmProblem):
            self.value("K", lambda p: p.views["src"].extents[-1])
            self.define(SUMS_INTEGERS=problem.sums_integers, EXACT_SUMS=problem.stores_exact_sums)
        names = list(problem.views if tensors is None else tensors)
        for name in names:
            self._declare(name, problem.views[name])
        for name, neutral in _NEUTRAL_PARAMETERS.items():
            if name not in names:
                self._code.append(accessors.absent_macros(name, neutral))

    def define(self, **constants: int | str) -> None:
        for name, value in constants.items():
            self._constants[name] = str(int(value) if isinstance(value, bool) else value)

    def build_option(self, option: str) -> None:
        self._options.append(option)

    def code(self, text: str) -> None:
        """Adds generated C, after the accessors and before the epilogue."""
        self._code.append(text + "\n")

    def late_code(self, text: str) -> None:
        """Adds generated C, after the epilogue."""
        self._late_code.append(text + "\n")

    def value(self, name: str, getter: Callable[[P], int], *, per_call: bool = False) -> None:
        """Defines `name` as an `idx`: a constant if it is known, else passed with each call."""
        text = self.expression(name.lower(), getter, per_call=per_call)
        self._constants[name] = text if text.isdigit() else f"((idx){text})"

    def expression(self, field: str, getter: Callable[[P], int], *, per_call: bool = False) -> str:
        """C for a 64-bit value: a literal if it is known, else a field of the call's `rt`."""
        if not per_call and (known := getter(self._general or self._problem)) != RUNTIME:
            return str(known)
        self._values[field] = getter
        return f"rt.{field}"

    def size(self, field: str, value: int) -> str:
        """C for a number that depends on the shape, in a kernel that takes no RUNTIME values."""
        return self.expression(field, lambda _: value, per_call=self._general is not None)

    def batch_indices(self, name: str) -> list[str]:
        """C for the index along each batch axis of a view, given the flat index `b`."""
        return self.indices("b", f"{name}_batch", lambda p: p.views[name].extents[:-2], "uidx")

    def indices(self, flat: str, label: str, extents: Callable[[P], Dims], kind: str) -> list[str]:
        """C for the index along each axis, given the row-major index `flat`, as that C type."""

        def index(axis: int) -> str:
            step = self.expression(
                f"{label}_step{axis}", lambda p: product(extents(p)[axis + 1 :]) or 1
            )
            text = f"({kind})({flat})" + f" / ({kind}){step}" * (step != "1")
            if axis == 0:
                return text
            size = self.expression(f"{label}_size{axis}", lambda p: extents(p)[axis] or 1)
            return f"{text} % ({kind}){size}"

        return [index(axis) for axis in range(len(extents(self._problem)))]

    def offset(self, name: str, indices: Sequence[str]) -> str:
        """C for the element offset in view `name`, given one index per axis."""
        view = self._problem.views[name]

        def stride(axis: int) -> str:
            return self.expression(
                f"{name}_stride{axis}", lambda p: p.views[name].axes[axis].stride
            )

        strides = [stride(axis) if view.varies(axis) else "0" for axis in range(len(view.extents))]
        return accessors.offset_expression(view, indices, strides)

    def scratch(self, name: str, dtype: DType, count: Callable[[P], int]) -> None:
        """Books `count` elements as `<name>_ptr`. Launches that give one name share them."""
        self._buffers[name] = dtype.bits
        self._written.add(name)
        self._scratch[name] = lambda p: byte_count(dtype, count(p))
        pointer = f"((global {accessors.storage_type(dtype)}*){name}_buffer + rt.{name}_base)"
        self.define(**{f"{name}_ptr": pointer})

    def split_k_workspace(self, words: Callable[[P], int]) -> None:
        """Gives `split_k_ptr`: that many words that are zero, and must be left zero."""
        self._buffers[SPLIT_K] = 32
        self._written.add(SPLIT_K)
        self._split_k_bytes = lambda p: 4 * max(1, words(p))
        self.define(split_k_ptr=f"((global uint*){SPLIT_K}_buffer)")

    def launch(
        self,
        path: str,
        entry: str,
        grid: Callable[[P], Grid],
        *,
        binary_edits: tuple[tuple[bytes, bytes], ...] = (),
    ) -> Launch:
        """`path` names the .cl file from the package's root, as `#include` lines in it do."""
        fields = [*(f"{name}_base" for name in self._buffers), *self._values]
        parameters = [
            f"global {'' if name in self._written else 'const '}uchar* restrict {name}_buffer"
            for name in self._buffers
        ]
        text = "".join(
            (
                *(f"#define {name} {value}\n" for name, value in self._constants.items()),
                f"typedef struct {{ long {', '.join(fields)}; }} CallValues;\n",
                f"#define PARAMS {', '.join(parameters)}, CallValues rt\n",
                f"#define ARGS {', '.join(f'{name}_buffer' for name in self._buffers)}, rt\n",
                '#include "_codegen/include/types.h"\n',
                *self._code,
                epilogue_source(self._problem) if self._has_epilogue else "",
                *self._late_code,
                f'#include "{path}"\n',
            )
        )
        return Launch(
            ProgramText(_expand_includes(text, set()), tuple(self._options), binary_edits),
            entry,
            dict(self._buffers),
            tuple(self._values.values()),
            dict(self._scratch),
            self._split_k_bytes,
            grid,
        )

    def _declare(self, name: str, view: View) -> None:
        self._buffers[view.argument] = view.dtype.bits
        if view.written:
            self._written.add(view.argument)
        if view.argument.startswith(TEMPORARY_PREFIX) and not view.patches:
            self._scratch[view.argument] = lambda p: p.views[name].desc.nbytes
        batch = self.batch_indices(name)
        indices = [*batch, "i", "j"][len(batch) + 2 - len(view.extents) :]
        offset = _patch_offset(*view.patches) if view.patches else self.offset(name, indices)
        if view.patches and name == "src":
            self._code.append(_patch_parts(*view.patches))
        self._code += [
            f"#define {name}_offset(b, i, j) ({offset})\n",
            accessors.element_macros(name, view),
            accessors.vector_macros(name, view, use_alignment=self._facts.kind == "gpu"),
        ]


def _patch_offset(patches: Patches, images: View) -> str:
    indices, exists = patches.indices()
    strides = [str(axis.stride) for axis in images.axes]
    return f"{exists} ? {accessors.offset_expression(images, indices, strides)} : -1L"


def _patch_parts(patches: Patches, images: View) -> str:
    """The macros of include/patches.h."""
    if not patches.has_few_positions or any(axis.blocks for axis in images.axes[2:]):
        return "#define SEPARABLE_PATCHES 0\n"
    strides = [str(axis.stride) for axis in images.axes]

    def offset(image: str, channel: str, spatial: Sequence[str]) -> str:
        return accessors.offset_expression(images, [image, channel, *spatial], strides)

    (image, origins, gaps), (channel, distances, bits) = patches.row_part(), patches.column_part()
    return (
        "#define SEPARABLE_PATCHES 1\n"
        f"#define src_patch_start(i) ({offset(image, '0', origins)})\n"
        f"#define src_patch_gaps(i) ({gaps})\n"
        f"#define src_tap_offset(b, j) ({offset('0', channel, distances)})\n"
        f"#define src_tap_bits(j) ({bits})\n"
    )


def _expand_includes(text: str, seen: set[str]) -> str:
    def contents(match: re.Match[str]) -> str:
        if match[1] in seen:
            return ""
        seen.add(match[1])
        return _expand_includes(_read(match[1]), seen)

    return _INCLUDE.sub(contents, text)


@functools.cache
def _read(path: str) -> str:
    return importlib.resources.files("dnnpy").joinpath(path).read_text(encoding="utf-8")
