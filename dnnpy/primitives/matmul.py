"""Matmul: `dst[batch.., M, N] = src[batch.., M, K] x weights[batch.., K, N] + bias`."""

from collections.abc import Mapping

from .._codegen.view import View
from .._core.errors import InvalidArguments
from .._core.extents import RUNTIME, Dims
from .._core.memory_desc import MemoryDesc
from .._runtime.engine import Engine
from ..attrs.attr import Attr
from .base.descriptor import Work
from .base.side_views import Descs, broadcast_view, side_views
from .base.verbose_info import full_axes_mask
from .gemm import GemmHolder, dst_columns, gemm_text, gemm_work


class MatmulDesc(GemmHolder):
    """Validates a matmul, folds it to the least rank, and picks the nested gemm's kernel.

    All tensors have one rank, from 2 to 12. Batch axes of src and weights may broadcast, and every
    axis of bias. `impl` keeps only the kernel of that name, or else those whose name contains it.
    """

    _kind = "matmul"

    def __init__(
        self,
        engine: Engine,
        src: MemoryDesc,
        weights: MemoryDesc,
        dst: MemoryDesc,
        bias: MemoryDesc | None = None,
        attr: Attr | None = None,
        *,
        impl: str | None = None,
    ) -> None:
        descs = {"src": src, "weights": weights, "bias": bias, "dst": dst}
        super().__init__(engine, descs, attr, impl)

    def _views(self, descs: Descs) -> dict[str, View]:
        return matmul_views(descs, self.attr)

    def _work(self, views: Mapping[str, View]) -> Work:
        return gemm_work(views, self.attr)

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        return gemm_text(self.args, descs)

    def _desc_suffix(self, name: str, desc: MemoryDesc) -> str:
        return f"_mask{full_axes_mask(desc)}" if name == "bias" else ""


def matmul_views(descs: Descs, attr: Attr) -> dict[str, View]:
    src, weights, dst = descs["src"], descs["weights"], descs["dst"]
    _check_dims(src.dims, weights.dims, dst.dims, attr)
    batch = dst.dims[:-2]
    views = {
        "src": View.of("src", src, batch + src.dims[-2:]),
        "weights": View.of("weights", weights, batch + weights.dims[-2:]),
    }
    if "bias" in descs:
        views["bias"] = broadcast_view("bias", descs["bias"], dst.dims[:-1] + weights.dims[-1:])
    views["dst"] = View.of("dst", dst, written=True)
    return views | side_views(attr, views, descs, ("src", "weights", "dst"))


def _check_dims(src: Dims, weights: Dims, dst: Dims, attr: Attr) -> None:
    def fail(rule: str) -> InvalidArguments:
        return InvalidArguments(f"src {src}, weights {weights}, dst {dst}: {rule}")

    if not len(src) == len(weights) == len(dst) >= 2:
        raise fail("all need the same rank, of at least 2")
    columns = dst_columns(weights[-1], attr)
    for letter, (first, one), (second, other) in (
        ("K", ("src", src[-1]), ("weights", weights[-2])),
        ("M", ("src", src[-2]), ("dst", dst[-2])),
        (
            "N" if columns == weights[-1] else "N after the Glu",
            ("weights", columns),
            ("dst", dst[-1]),
        ),
    ):
        if one != other:
            raise fail(f"{letter} is {one!r} in {first} but {other!r} in {second}")
    for axis, (left, right, result) in enumerate(zip(src[:-2], weights, dst, strict=False)):
        if left != right and 1 not in (left, right):
            both = "be RUNTIME in both" if RUNTIME in (left, right) else "be equal"
            raise fail(f"batch axis {axis} of src and weights must {both}, or be 1 in one of them")
        if result != (expected := right if left == 1 else left):
            raise fail(f"batch axis {axis} of dst must be {expected!r}")
