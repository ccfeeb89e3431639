"""A copy of a convolution's src, channels last, with a group's channels padded to 16 bytes.

The loaders fetch patches in cells of 16 bytes. The copy costs less than gathering those would.
"""

import math

import attrs

from ...._codegen.accessors import offset_expression
from ...._codegen.kernel import Grid, Launch, flat_grid
from ...._codegen.patches import Patches
from ...._codegen.problem import GemmProblem
from ...._codegen.source import Source
from ...._codegen.view import TEMPORARY_PREFIX, View
from ...._core.device_facts import DeviceFacts
from ...._core.extents import round_up
from ...._core.memory_desc import MemoryDesc
from ...._core.tags import AXIS_LETTERS

_COPY = f"{TEMPORARY_PREFIX}images"


def padded_k(problem: GemmProblem) -> int:
    if not problem.src.patches:
        return problem.k
    patches, _, channels = _parts(problem)
    return math.prod(patches.window.kernel) * channels


def unpadded_row(problem: GemmProblem) -> tuple[str, str]:
    """C for the weights' row at the padded `k`, and for whether there is one."""
    patches, _, channels = _parts(problem)
    channel = f"(k) % {channels}"
    return f"(k) / {channels} * {patches.channels} + {channel}", f"{channel} < {patches.channels}"


def over_copy(problem: GemmProblem) -> GemmProblem:
    """The same gemm, with its patches in the copy."""
    patches, images, channels = _parts(problem)
    letters = AXIS_LETTERS[: len(images.extents)]
    dims = (images.extents[0], problem.batch * channels, *patches.inputs)
    copy = View.of(_COPY, MemoryDesc(dims, images.dtype, f"a{letters[2:]}b"))
    src = attrs.evolve(
        problem.src,
        argument=_COPY,
        extents=(*problem.src.extents[:-1], padded_k(problem)),
        patches=(attrs.evolve(patches, channels=channels), copy),
    )
    return problem.with_views({**problem.views, "src": src})


def copy_launch(problem: GemmProblem, facts: DeviceFacts) -> Launch:
    patches, images, channels = _parts(problem)
    cells = problem.batch * channels * images.dtype.bits // 128

    def pixels(p: GemmProblem) -> int:
        return p.m // math.prod(patches.outputs) * math.prod(patches.inputs)

    source = Source(problem, facts, ["src"], epilogue=False)
    image, *place = source.indices("pixel", "pixel", lambda _: (1, *patches.inputs), "ulong")
    strides = [str(axis.stride) for axis in images.axes]
    offset = offset_expression(images, [image, "channel", *place], strides)
    # Where channels lie apart, neighbours take neighbouring pixels, but still fill whole sectors.
    beside = cells if images.stride(1) == 1 else math.gcd(cells, 2)
    source.define(CHANNELS=patches.channels, CELLS=cells, CELLS_BESIDE=beside)
    source.define(**{"OFFSET(pixel, channel)": f"({offset})"})
    source.define(PIXELS=source.expression("pixels", pixels, per_call=True))
    source.scratch(_COPY, images.dtype, lambda p: pixels(p) * p.batch * channels)

    def grid(p: GemmProblem) -> Grid:
        return flat_grid(round_up(pixels(p), 32) * cells, facts)

    return source.launch("gpu/nvidia/gemm/images.cl", "copy_images", grid)


def _parts(problem: GemmProblem) -> tuple[Patches, View, int]:
    """The patches, the images that they lie in, and a group's channels once padded."""
    assert problem.src.patches
    patches, images = problem.src.patches
    return patches, images, round_up(patches.channels, 128 // images.dtype.bits)
