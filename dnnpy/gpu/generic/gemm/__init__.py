"""Gemm kernels for any device."""
