"""Gemm kernels on tensor cores."""
