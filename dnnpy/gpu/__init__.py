"""What kernels share, and the kernel families for GPUs. Internal; import `dnnpy`."""
