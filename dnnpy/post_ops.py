"""Operations fused onto a primitive's result, for `Attr(post_ops=[...])`."""

from .attrs.post_ops import Binary, Eltwise, Glu, Prelu, Select, Sum

__all__ = ["Binary", "Eltwise", "Glu", "Prelu", "Select", "Sum"]
