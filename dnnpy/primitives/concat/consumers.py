"""What reads a concat's result, as far as the order of its inputs matters."""

from collections.abc import Sequence

import attrs

from ..._core.errors import InvalidArguments, require_instance
from ..._core.extents import as_integer
from ..._core.memory_desc import MemoryDesc, require_desc
from ...attrs.attr import Attr
from ..convolution import ConvolutionDesc, DeconvolutionDesc
from ..fc import FullyConnectedDesc


@attrs.frozen(init=False, eq=False)
class FullyConnected:
    """A layer whose src is [MB, features, spatial...], or that flattened row-major to 2D."""

    desc: FullyConnectedDesc
    constant_weights: bool

    def __init__(self, desc: FullyConnectedDesc, *, constant_weights: bool = True) -> None:
        require_instance("desc", desc, FullyConnectedDesc)
        self.__attrs_init__(desc, bool(constant_weights))

    @property
    def weights(self) -> MemoryDesc:
        return self.desc.args["weights"]

    @property
    def attr(self) -> Attr:
        return self.desc.attr


@attrs.frozen(init=False, eq=False)
class Convolution:
    """A convolution or deconvolution descriptor, or the weights of one that the caller runs.

    Those are [OC, IC, spatial...], in any layout.
    """

    weights: MemoryDesc
    attr: Attr
    groups: int
    constant_weights: bool
    _input_axis: int

    def __init__(
        self,
        weights: MemoryDesc | ConvolutionDesc | DeconvolutionDesc,
        attr: Attr | None = None,
        *,
        groups: int = 1,
        constant_weights: bool = True,
    ) -> None:
        if isinstance(weights, ConvolutionDesc | DeconvolutionDesc):
            if attr is not None or groups != 1:
                raise InvalidArguments(f"{weights!r} has its own attr and groups: give neither")
            filters = weights.args["weights"]
            axis = len(filters.dims) - len(weights.args["src"].dims) + 1
            count = filters.dims[0] if axis == 2 else 1
            self.__attrs_init__(filters, weights.attr, count, bool(constant_weights), axis)
            return
        if len(require_desc("weights", weights).dims) < 3:
            raise InvalidArguments(f"weights has dims {weights.dims}, not [OC, IC, spatial...]")
        count = as_integer("groups", groups)
        if count < 1:
            raise InvalidArguments(f"groups={groups} must be at least 1")
        self.__attrs_init__(weights, _as_attr(attr), count, bool(constant_weights), 1)


@attrs.frozen(init=False, eq=False)
class FeatureWise:
    """An operation that treats each feature alike, and hands them on in the same order."""

    consumers: tuple["Consumer", ...]
    attr: Attr

    def __init__(self, consumers: Sequence["Consumer"], attr: Attr | None = None) -> None:
        self.__attrs_init__(as_consumers(consumers), _as_attr(attr))


class Activation(FeatureWise):
    """An eltwise function, with what is fused onto it in `attr`. `consumers` read its result."""


class Pooling(FeatureWise):
    """Pooling over spatial axes, with what is fused onto it in `attr`. `consumers` read it."""


@attrs.frozen(eq=False)
class Output:
    """The tensor leaves the network."""


@attrs.frozen(eq=False)
class Other:
    """Any other operation. Its `name` appears in the reason for keeping the order."""

    name: str


Layer = FullyConnected | Convolution
Consumer = FullyConnected | Convolution | FeatureWise | Output | Other


def input_axis(layer: Layer) -> int:
    """That of the input features in its weights, which may start with an axis of groups."""
    return layer._input_axis if isinstance(layer, Convolution) else 1


def as_consumers(given: object) -> tuple[Consumer, ...]:
    if not isinstance(given, Sequence) or not given:
        raise InvalidArguments(
            f"consumers={given!r} must be a list of at least one value from dnnpy.consumers; "
            "Output() stands for a result that leaves the network"
        )
    for index, consumer in enumerate(given):
        if not isinstance(consumer, Consumer):
            raise InvalidArguments(f"consumers[{index}]={consumer!r} is not from dnnpy.consumers")
    return tuple(given)


def _as_attr(attr: Attr | None) -> Attr:
    if attr is None:
        return Attr()
    require_instance("attr", attr, Attr)
    return attr
