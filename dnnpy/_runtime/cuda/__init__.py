"""The CUDA runtime: it launches the PTX of NVIDIA's OpenCL compiler through the CUDA driver."""
