"""Kernels in which each result reads a few elements of each input."""
