"""Descriptors: validation, folding, dispatch and execution. Internal; import `dnnpy`."""
