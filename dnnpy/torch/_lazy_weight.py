"""What a layer's `.weight` is."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_NEED_NO_VALUES = {
    *(
        getattr(torch.Tensor, name).__get__
        for name in "device dtype is_cpu is_cuda is_meta ndim requires_grad shape".split()
    ),
    *(getattr(torch.Tensor, name) for name in "__len__ dim is_floating_point numel size".split()),
}


class LazyWeight(torch.Tensor):  # type: ignore[misc]
    """Dequantizes when its values are used. peft, and T5 in every step, ask only for its type."""

    _floats: torch.Tensor | None = None
    _is_hf_initialized = True
    """Else transformers would fill it with random values after loading."""

    def __new__(
        cls, like: torch.Tensor, read: Callable[[], torch.Tensor], write: Callable[[Any], None]
    ) -> Any:
        return torch.Tensor._make_wrapper_subclass(
            cls, like.shape, dtype=like.dtype, device=like.device
        )

    def __init__(
        self, like: torch.Tensor, read: Callable[[], torch.Tensor], write: Callable[[Any], None]
    ) -> None:
        self._read, self._write = read, write

    def _values(self) -> torch.Tensor:
        if self._floats is None:
            self._floats = self._read()
        return self._floats

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        if func == torch.Tensor.data.__set__ and isinstance(args[0], cls):
            args[0]._floats = None
            return args[0]._write(args[1])  # It is how peft merges an adapter.
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs or {}))
        return func(*args, **kwargs)
