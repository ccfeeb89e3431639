"""Quantization, post-ops and modes: frozen values and their legality. Internal; import `dnnpy`."""
