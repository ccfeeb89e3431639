"""dot, gemv and gemm in BLAS's terms, row-major, on memories and pyopencl arrays."""

from ._calls import dot, gemm, gemv

__all__ = ["dot", "gemm", "gemv"]
