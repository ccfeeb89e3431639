"""Convolution and deconvolution."""

from .descriptor import ConvolutionDesc, DeconvolutionDesc

__all__ = ["ConvolutionDesc", "DeconvolutionDesc"]
