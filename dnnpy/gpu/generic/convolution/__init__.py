"""Convolutions that are not run as a gemm."""
