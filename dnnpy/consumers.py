"""What reads a concat's result: the descriptions that `ConcatOrder` takes."""

from .primitives.concat.consumers import (
    Activation,
    Convolution,
    FullyConnected,
    Other,
    Output,
    Pooling,
)

__all__ = ["Activation", "Convolution", "FullyConnected", "Other", "Output", "Pooling"]
