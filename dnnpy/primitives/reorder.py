"""Reorder: the same values in another layout or type."""

from collections.abc import Mapping

from .._codegen.kernel import Kernel
from .._codegen.problem import ReorderProblem
from .._codegen.view import View
from .._core.errors import InvalidArguments, require_instance
from .._core.extents import RUNTIME, format_dims
from .._core.frozen_map import FrozenMap
from .._core.memory_desc import MemoryDesc
from .._runtime.engine import Engine, backend_of
from .._runtime.memory import Memory
from .._runtime.stream import Stream
from ..attrs.attr import Attr
from ..cpu.concat.runs import ConcatCpuFeatures
from ..gpu.generic.concat.vectors import ConcatFeatures
from ..gpu.generic.reorder.chunks import ReorderChunks
from ..gpu.generic.reorder.elements import ReorderGather, ReorderRef
from ..gpu.generic.reorder.lines import ReorderLines
from ..gpu.generic.reorder.quantize import ReorderQuantize
from ..gpu.generic.reorder.transpose import ReorderTranspose
from .base.descriptor import Descriptor, Work
from .base.side_views import Descs, dst_mode, side_views

REORDER: tuple[Kernel[ReorderProblem], ...] = (
    ReorderQuantize(),
    ReorderLines(ConcatCpuFeatures(), ConcatFeatures()),
    ReorderTranspose(),
    ReorderChunks(),
    ReorderGather(),
    ReorderRef(),
)
"""The kernels, best first."""


class ReorderDesc(Descriptor):
    """`dst = (src_scale * (src - src_zero_point) + sum) / dst_scale + dst_zero_point`."""

    _kind = "reorder"
    _in_place = ("src",)

    def __init__(
        self,
        engine: Engine,
        src: MemoryDesc,
        dst: MemoryDesc,
        attr: Attr | None = None,
        *,
        impl: str | None = None,
    ) -> None:
        super().__init__(engine, {"src": src, "dst": dst}, attr, impl)

    def _views(self, descs: Descs) -> dict[str, View]:
        src, dst = descs["src"], descs["dst"]
        for name in ("src", "dst"):
            if descs[name].is_any:
                raise InvalidArguments(f"{name} has layout 'any', but a reorder needs both layouts")
        if src.dims != dst.dims:
            raise InvalidArguments(
                f"src has dims {src.dims} and dst {dst.dims}: they must be equal"
            )
        views = {"src": View.of("src", src), "dst": View.of("dst", dst, written=True)}
        return views | side_views(self.attr, views, descs, ("src", "dst"))

    def _work(self, views: Mapping[str, View]) -> Work:
        problem = ReorderProblem(
            views=FrozenMap(views), post_ops=self.attr.post_ops, dst_mode=dst_mode(self.attr)
        )
        return [(REORDER, problem)]

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        mask = sum(1 << axis for axis, dim in enumerate(self.args["src"].dims) if dim == RUNTIME)
        return f"runtime-dim-mask:{mask}" if mask else "", format_dims(descs["dst"].dims)


def reorder(stream: Stream, memory: Memory, desc: MemoryDesc) -> Memory:
    """A new memory with the values of `memory` in `desc`'s layout and type, made on the device.

    A memory of another context comes over through the host first.
    """
    for name, value, expected in (("stream", stream, Stream), ("memory", memory, Memory)):
        require_instance(name, value, expected)
    primitive = ReorderDesc(stream.engine, memory.desc, desc).create()
    if backend_of(memory.engine).context_id != backend_of(stream.engine).context_id:
        memory = Memory.from_numpy(stream.engine, memory.numpy(), memory.desc)
    result = Memory(stream.engine, desc)
    primitive.execute(stream, src=memory, dst=result)
    return result
