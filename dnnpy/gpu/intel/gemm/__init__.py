"""Gemm kernels on sub-groups."""
