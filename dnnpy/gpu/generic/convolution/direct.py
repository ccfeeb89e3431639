"""The depthwise kernel, and the reference that takes any layout."""

import attrs

from ...._codegen.kernel import Grid, Kernel, Launch, flat_grid, require
from ...._codegen.problem import Problem
from ...._codegen.source import Source
from ...._codegen.window import Window
from ...._core.device_facts import DeviceFacts
from ...._core.dtypes import DType
from ...._core.extents import Dims, ceil_div

_FILE = "gpu/generic/convolution/direct.cl"
_STRIP = 4
"""Outputs of a row that a work-item takes, so that it loads their shared inputs once."""
_MOST_TAPS_OF_A_ROW = 32


@attrs.frozen(cache_hash=True, kw_only=True)
class ConvolutionProblem(Problem):
    """src and dst are [N, D, H, W, C], and weights [OC / G, IC / G, D, H, W, G]."""

    kind = "convolution"

    window: Window
    is_transposed: bool

    @property
    def sums_integers(self) -> bool:
        operands = ("src", "weights", "src_zero_points", "weights_zero_points")
        return all(self.views[name].dtype.is_integer for name in operands if name in self.views)

    def mergeable_axes(self) -> Dims:
        return ()


def _source(problem: ConvolutionProblem, facts: DeviceFacts) -> Source[ConvolutionProblem]:
    views, window, source = problem.views, problem.window, Source(problem, facts)
    is_scaled = "src_scales" in views or "weights_scales" in views or problem.has_epilogue
    source.define(
        TRANSPOSED=problem.is_transposed,
        SUMS_INTEGERS=problem.sums_integers,
        EXACT_SUMS=problem.sums_integers and problem.dst.dtype == DType.s32 and not is_scaled,
        GROUP_OUTPUTS=views["weights"].extents[0] or 1,
        GROUP_INPUTS=views["weights"].extents[1],
    )
    for axis, letter in enumerate("DHW"):
        sizes = {
            "INPUT": views["src"].extents[1 + axis],
            "OUTPUT": problem.dst.extents[1 + axis] or 1,
        }
        sizes |= {name.upper(): values[axis] for name, values in attrs.asdict(window).items()}
        source.define(**{f"{name}_{letter}": size for name, size in sizes.items()})
    return source


class Depthwise(Kernel[ConvolutionProblem]):
    name = "generic:convolution:depthwise"

    def check(self, problem: ConvolutionProblem, facts: DeviceFacts) -> None:
        outputs, inputs, *_, width, _ = problem.views["weights"].extents
        require((outputs, inputs) == (1, 1), f"a group has {inputs} inputs and {outputs} outputs")
        require(not problem.is_transposed, "it is a deconvolution")
        require(problem.n % 8 == 0, f"{problem.n} channels are not a multiple of 8")
        require(width <= _MOST_TAPS_OF_A_ROW, f"the window is {width} wide")
        for name in ("src", "weights"):
            dtype = problem.views[name].dtype
            require(dtype != DType.s32, f"{name} is {dtype}")

    def launches(self, problem: ConvolutionProblem, facts: DeviceFacts) -> list[Launch]:
        is_cpu = facts.kind == "cpu"
        source = _source(problem, facts)
        source.define(STRIP=_STRIP, BY_ROWS=is_cpu)

        def grid(p: ConvolutionProblem) -> Grid:
            if is_cpu:
                return (p.batch,), (1,)
            return flat_grid(p.batch * ceil_div(p.m, _STRIP) * (p.n // 8), facts)

        return [source.launch(_FILE, "depthwise", grid)]


class ConvolutionRef(Kernel[ConvolutionProblem]):
    name = "generic:convolution:ref"

    def launches(self, problem: ConvolutionProblem, facts: DeviceFacts) -> list[Launch]:
        def grid(p: ConvolutionProblem) -> Grid:
            return flat_grid(p.batch * p.m * p.n, facts)

        return [_source(problem, facts).launch(_FILE, "convolution_ref", grid)]


DIRECT = (Depthwise(), ConvolutionRef())
