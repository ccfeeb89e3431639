"""Gemm kernels for CPUs."""
