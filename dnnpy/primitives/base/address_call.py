"""A call on bare addresses, for a framework whose tensors change from call to call."""

from collections.abc import Mapping

from ..._core.dtypes import byte_count
from ..._core.errors import InvalidArguments
from ..._core.memory_desc import VECTOR_BITS, MemoryDesc, layout_of
from ..._runtime.interface import Backend, Event
from ..._runtime.stream import BoundCall, Stream, queue_of, run

_ALIGNMENT = VECTOR_BITS // 8


class AddressCall:
    """What `Primitive.bind_addresses` returns."""

    def __init__(self, backend: Backend, call: BoundCall, open_: Mapping[str, MemoryDesc]) -> None:
        self._backend, self._call = backend, call
        self._open = [
            (name, byte_count(d.dtype, d.offset0 + layout_of(d).span), d.dtype.bits, d.offset0)
            for name, d in open_.items()
        ]
        if call.call.needs:
            backend.reserve(*call.call.needs)

    def __call__(self, stream: Stream, *addresses: int) -> Event:
        """Queues the work on the tensors at `addresses`, in the order that they were described.

        Only their alignment is checked. The caller keeps them valid until the work is done.
        """
        call, slots, written, arguments = self._call
        slots, locate = dict(slots), self._backend.locate
        if len(addresses) != len(self._open):
            names = ", ".join(name for name, *_ in self._open)
            raise InvalidArguments(f"{len(addresses)} addresses are given, but it takes {names}")
        for (name, nbytes, bits, first), address in zip(self._open, addresses, strict=False):
            if not nbytes:
                continue
            if address.__class__ is not int or address % _ALIGNMENT or address <= 0:
                raise InvalidArguments(
                    f"{name}'s address, {address!r}, is not a positive multiple of {_ALIGNMENT}"
                )
            handle, offset = locate(address, nbytes)
            slots[name] = handle, offset * 8 // bits + first
        return run(queue_of(stream, self._backend), call, slots, written, arguments)
