"""Copies of the operands that the tensor cores cannot read as they are."""

from ...._codegen.accessors import storage_type
from ...._codegen.kernel import Grid, Launch
from ...._codegen.problem import GemmProblem
from ...._codegen.source import Source
from ...._core.device_facts import DeviceFacts
from ...._core.extents import ceil_div
from . import images
from .operands import Operand, Operands, book_copy, is_batched

_SIDE = 64
_THREADS = 256


def copy_launches(problem: GemmProblem, facts: DeviceFacts, operands: Operands) -> list[Launch]:
    copied = (operand for operand in (operands.src, operands.weights) if operand.is_copied)
    launches = [_copy_launch(problem, facts, operand) for operand in copied]
    return (
        [images.copy_launch(problem, facts), *launches] if operands.src.needs_images else launches
    )


def _copy_launch(problem: GemmProblem, facts: DeviceFacts, operand: Operand) -> Launch:
    name, view = operand.name, problem.views[operand.name]
    has_batch = is_batched(problem, name)
    tensors = [key for key in problem.views if key.startswith(name)]
    source = Source(problem, facts, tensors, epilogue=False)
    book_copy(source, problem, operand)
    line_axis = -3 - operand.k_axis
    reads_along_k = view.stride(line_axis) != 1
    at, exists = "b, line, k" if name == "src" else "b, k, line", "1"
    if operand.padded_k:
        row, exists = images.unpadded_row(problem)
        at = f"b, {row}, line"
        source.define(K=operand.padded_k)
    run = f"*(global const {name}_t8*)({name}_ptr + {name}_offset({at}))"
    if operand.is_dequantized:
        value = f"encode_{operand.dtype}({name}_value({at}))"
    elif view.dtype == operand.dtype:
        value = f"{name}_get({name}_offset({at}))"
    else:
        value = f"encode_{operand.dtype}({name}_load({at}))"
        run = f"encode8_{operand.dtype}({name}_decode8({run}))"
    has_runs = view.is_aligned(operand.k_axis if reads_along_k else line_axis, 8)
    if has_runs and view.dtype.bits in (8, 16) and not (operand.is_dequantized or operand.padded_k):
        source.define(**{"RUN(b, line, k)": f"({run})"})
    source.value("LINE_LENGTH", operand.copied_line)
    source.define(
        copy_t=storage_type(operand.dtype),
        copy_t8=f"{storage_type(operand.dtype)}8",
        COPY=f"{name}_copy_ptr",
        LINES="M" if name == "src" else "N",
        READS_ALONG_K=reads_along_k,
        **{"VALUE(b, line, k)": f"({exists} ? {value} : 0)"},
    )

    def grid(p: GemmProblem) -> Grid:
        squares = ceil_div(operand.lines(p), _SIDE) * ceil_div(operand.copied_line(p), _SIDE)
        return ((p.batch if has_batch else 1) * squares * _THREADS,), (_THREADS,)

    return source.launch("gpu/nvidia/gemm/repack.cl", "repack", grid)
