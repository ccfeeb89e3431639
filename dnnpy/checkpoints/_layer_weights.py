"""What float and quantized weights share: the way from the host to a fully connected layer."""

import abc
import inspect
from typing import Any

from .. import (
    Attr,
    Descriptor,
    FullyConnectedBackwardDataDesc,
    FullyConnectedDesc,
    InvalidArguments,
    Memory,
    MemoryDesc,
    Stream,
    reorder,
)
from ._checks import Array, require_name

PARAMETERS = ("scales", "zero_points", "super_scales", "mins", "super_mins")
"""As Attr and QuantizedWeights both name them."""
_ATTR_SETTINGS = tuple(inspect.signature(Attr).parameters)


class LayerWeights(abc.ABC):
    values: Array
    bias: Array | None
    input_order: Array | None

    @property
    @abc.abstractmethod
    def desc(self) -> MemoryDesc:
        """The `weights` of a FullyConnectedDesc, with the layout left to the kernel."""

    def attr(self, **settings: Any) -> Attr:
        """The `attr` of a FullyConnectedDesc. `settings` are Attr's, such as `post_ops`.

        The weights' scales and zero points join those that `settings` give for other arguments.
        """
        for name in settings:
            require_name("setting of dnnpy.Attr", name, _ATTR_SETTINGS)
        return Attr(**settings)

    @abc.abstractmethod
    def dequantize(self) -> Array:
        """The float32 weights, [OC, IC], with the inputs in their original order."""

    @property
    def shape(self) -> tuple[int, int]:
        """The float layer's [OC, IC]. `values` are wider if `input_order` repeats inputs."""
        outputs, columns = self.values.shape
        return outputs, columns if self.input_order is None else int(self.input_order.max()) + 1

    @property
    def bias_desc(self) -> MemoryDesc | None:
        """The `bias` of a FullyConnectedDesc."""
        return None if self.bias is None else MemoryDesc(self.bias.shape, self.bias.dtype)

    def upload(
        self, stream: Stream, descriptor: Descriptor, *, src_is_reordered: bool = False
    ) -> dict[str, Memory]:
        """The weights, their parameters and the bias, packed on the device for `descriptor.args`.

        Weights with an `input_order` need `src_is_reordered`, the caller's promise to apply it.
        """
        if not isinstance(stream, Stream):
            raise InvalidArguments(f"stream must be a dnnpy.Stream, not {type(stream).__name__}")
        if self.input_order is not None and not src_is_reordered:
            raise InvalidArguments(
                "these weights are in activation order: give the layer x[..., input_order] as its "
                "src, and confirm it with src_is_reordered=True"
            )
        self._check_described_by(descriptor)
        packed = {}
        for name, array in self._arguments().items():
            if array is not None:
                plain, wanted = Memory.from_numpy(descriptor.engine, array), descriptor.args[name]
                packed[name] = plain if plain.desc == wanted else reorder(stream, plain, wanted)
        stream.wait()  # Frees the unpacked copies, and lets any stream use the packed ones.
        return packed

    def _arguments(self) -> dict[str, Array | None]:
        parameters = {f"weights_{field}": getattr(self, field, None) for field in PARAMETERS}
        return {"weights": self.values, **parameters, "bias": self.bias}

    def _check_described_by(self, descriptor: Descriptor) -> None:
        """A descriptor made for other weights would run, and give wrong results."""
        if not isinstance(descriptor, FullyConnectedDesc | FullyConnectedBackwardDataDesc):
            raise InvalidArguments(
                f"descriptor must be a dnnpy.FullyConnectedDesc, not {type(descriptor).__name__}: "
                "these weights are [OC, IC], for x @ weights.T"
            )
        advice = "describe the layer with their desc, bias_desc and attr()"
        for name, array in self._arguments().items():
            wanted = descriptor.args.get(name)
            if name == "bias" and array is None:
                continue  # The caller may bring a bias of their own.
            held = None if array is None else MemoryDesc(array.shape, array.dtype)
            if name == "weights":
                held = MemoryDesc(self.desc.dims, self.desc.dtype)
            if held != (wanted and MemoryDesc(wanted.dims, wanted.dtype)):
                raise InvalidArguments(
                    f"{name} is {wanted} in the descriptor, but {held} in these weights: {advice}"
                )
        ours, theirs = self.attr(), descriptor.attr
        if ours.codebooks != theirs.codebooks:
            raise InvalidArguments(f"the descriptor and these weights differ in codebook: {advice}")
        for field in PARAMETERS:
            own, other = getattr(ours, field), getattr(theirs, field)
            if own and own["weights"].groups not in ((), other["weights"].groups):
                raise InvalidArguments(
                    f"the descriptor has groups={other['weights'].groups}, but these weights have "
                    f"{own['weights'].groups}: {advice}"
                )


def parameters_of(weights: LayerWeights) -> dict[str, Array]:
    """Those of PARAMETERS that it has."""
    arrays = {field: getattr(weights, field, None) for field in PARAMETERS}
    return {field: array for field, array in arrays.items() if array is not None}
