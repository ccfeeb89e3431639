"""Kernels in OpenCL C 1.2, for any device."""
