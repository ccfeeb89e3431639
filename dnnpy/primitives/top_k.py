"""Top-k, of which argmax is the case k = 1."""

from .._codegen.problem import MAX_INDEX
from .._codegen.view import View
from .._core.dtypes import DType
from .._core.errors import InvalidArguments, Unimplemented
from .._core.extents import RUNTIME, format_dims
from .._core.frozen_map import FrozenMap
from .._core.memory_desc import MemoryDesc
from .._runtime.engine import Engine
from ..gpu.generic.rows.top_k import TOP_K, TopKProblem
from .base import layouts
from .base.descriptor import Descriptor, Work
from .base.layouts import Views
from .base.side_views import Descs


class TopKDesc(Descriptor):
    """The k largest elements along src's last axis, largest first. With k = 1 it is argmax.

    `indices` is s32, and has src's dims with k for the last. `values` is optional, and has those
    dims and src's type. Of equal elements the earlier comes first, and NaN is the largest.
    """

    _kind = "top_k"
    _prop_kind = "forward_inference"

    def __init__(
        self,
        engine: Engine,
        src: MemoryDesc,
        indices: MemoryDesc,
        values: MemoryDesc | None = None,
        *,
        impl: str | None = None,
    ) -> None:
        descs = {"src": src, "indices": indices} | ({} if values is None else {"values": values})
        super().__init__(engine, descs, None, impl)

    def _views(self, descs: Descs) -> dict[str, View]:
        src, indices, values = descs["src"], descs["indices"], descs.get("values")
        if indices.dtype != DType.s32:
            raise InvalidArguments(f"indices is {indices.dtype}, but must be s32")
        if not (src.dims and indices.dims) or src.dims[:-1] != indices.dims[:-1]:
            raise InvalidArguments(
                f"src has dims {src.dims} and indices {indices.dims}: they need a last axis, and "
                "only that may differ"
            )
        columns, k = src.dims[-1], indices.dims[-1]
        if RUNTIME not in (columns, k) and k > columns:
            raise InvalidArguments(f"indices asks for {k} of a row's {columns} elements")
        if values is not None and (values.dims, values.dtype) != (indices.dims, src.dtype):
            raise InvalidArguments(f"values is {values}, but must be {src.dtype} {indices.dims}")
        if not 8 <= src.dtype.bits <= 32:
            raise Unimplemented(f"src is {src.dtype}, but top-k takes types of 8 to 32 bits")
        if columns > MAX_INDEX:
            raise Unimplemented(f"src has rows of {columns}, too long for s32 indices")
        return {
            name: View.of(name, layouts.laid_out_like(descs[name], ()), written=name != "src")
            for name in self._given
        }

    def _work(self, views: Views) -> Work:
        named = {"dst" if name == "indices" else name: view for name, view in views.items()}
        return [(TOP_K, TopKProblem(views=FrozenMap(named)))]

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        return "", ":".join(format_dims(descs[name].dims) for name in ("src", "indices"))
