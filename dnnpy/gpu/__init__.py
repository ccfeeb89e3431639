"""The kernel families for GPUs. Internal; import `dnnpy`."""
