"""Generates the macros through which kernels read and write a view."""

from collections.abc import Sequence

from .._core.dtypes import DType
from .view import View

_STORAGE_TYPES = {
    DType.f64: "double",
    DType.f32: "float",
    DType.f16: "ushort",
    DType.bf16: "ushort",
    DType.s64: "long",
    DType.s32: "int",
    DType.s8: "char",
}
_FROM_BITS = {DType.f64: "as_double({})", DType.f32: "as_float((uint){})"}


def storage_type(dtype: DType) -> str:
    return _STORAGE_TYPES.get(dtype, "uchar")


def offset_expression(view: View, indices: Sequence[str], strides: Sequence[str]) -> str:
    """The element offset at one C index per axis, given each axis's outer stride as C."""
    terms = []
    for axis, (index, stride) in enumerate(zip(indices, strides, strict=True)):
        if not view.varies(axis):
            continue
        step = view.groups[axis]
        for size, block_stride in reversed(view.axes[axis].blocks):
            terms.append(f"(long)((uidx)({index}) / {step} % {size}) * {block_stride}")
            step *= size
        outer = f"(uidx)({index}) / {step}" if step > 1 else index
        terms.append(f"(long)({outer}) * {stride}")
    return " + ".join(terms) or "0L"


def _number_macros(name: str, view: View) -> str:
    """`_number` and `_number8`: what stored bits mean, in the narrowest C type that holds it."""
    if not view.codebook:
        return f"""\
#define {name}_number(raw) decode_{view.dtype}(raw)
#define {name}_number8(raw) decode8_{view.dtype}(raw)
"""
    entries = ", ".join(f"{entry.hex()}f" for entry in view.codebook)
    return f"""\
#define HAS_{name}_codebook 1
constant float {name}_codebook[16] = {{{entries}}};
#define {name}_number(raw) {name}_codebook[raw]
INLINE float8 {name}_number8(uchar8 codes) {{ return EACH_LANE(float8, {name}_number, codes); }}
"""


def element_macros(name: str, view: View) -> str:
    """Access by offset: `_t`, `_ptr`, `_get`, `_put`, `_number`, `_decode` and `_encode`."""
    dtype, buffer, base = view.dtype, f"{view.argument}_buffer", f"rt.{view.argument}_base"
    const = "" if view.written else "const "
    if dtype.bits == 4:
        pointer = f"({buffer} + {base} / 2)"
        get = f"get_nibble({buffer}, {base} + (offset))"
        put = f"put_nibble({buffer}, {base} + (offset), raw)"
    else:
        pointer = f"((global {const}{name}_t*){buffer} + {base})"
        get = f"{name}_ptr[offset]"
        put = f"({name}_ptr[offset] = (raw))"
    if view.takes_number:
        number = _FROM_BITS.get(dtype, f"({name}_t){{}}").format(base)
        get = f"({name}_t)({buffer} ? {get} : {number})"
    if view.patches:
        get = f"((offset) < 0 ? ({name}_t)0 : {get})"
    return f"""\
#define HAS_{name} 1
#define {name}_has_gaps {view.patches is not None:d}
#define {name}_bits {dtype.bits}
#define {name}_type TYPE_{dtype}
typedef {storage_type(dtype)} {name}_t;
typedef {storage_type(dtype)}8 {name}_t8;
#define {name}_first {base}
#define {name}_ptr {pointer}
#define {name}_get(offset) {get}
#define {name}_put(offset, raw) {put}
{_number_macros(name, view)}\
#define {name}_decode(raw) ((real){name}_number(raw))
#define {name}_decode8(raw) convert_real8({name}_number8(raw))
#define {name}_encode(x) encode_{dtype}(x)
#define {name}_encode8(x) encode8_{dtype}(x)
#define {name}_load(b, i, j) {name}_decode({name}_get({name}_offset(b, i, j)))
#define {name}_load_int(b, i, j) ((int)decode_{dtype}({name}_get({name}_offset(b, i, j))))
#define {name}_load8(b, i, j) {name}_decode8({name}_get8(b, i, j))
"""


def vector_macros(name: str, view: View, use_alignment: bool) -> str:
    """`_get8` and `_put8`: columns j..j+7, for j a multiple of 8, by the widest legal access."""
    at = f"{name}_offset(b, i, j)"
    lanes = [f"{name}_offset(b, i, (j) + {lane})" for lane in range(8)]
    get = f"({name}_t8)({', '.join(f'{name}_get({lane})' for lane in lanes)})"
    put = "; ".join(f"{name}_put({lane}, v_.s{index})" for index, lane in enumerate(lanes))
    declaration = ""
    if not view.extents or not view.varies(-1) or view.groups[-1] % 8 == 0:
        get = f"({name}_t8)({name}_get({at}))"
    elif view.dtype.bits == 4:
        if view.is_aligned(-1, 8):
            get = f"get_nibbles8({name}_ptr + ({at}) / 2)"
    elif view.is_aligned(-1, 8) if use_alignment else view.is_contiguous(-1, 8):
        # A CPU loads from any address; PoCL would make each vload8 a function call.
        alignment = min(view.dtype.bits, 16) if use_alignment else 1
        declaration = f"typedef {name}_t8 {name}_aligned8 __attribute__((aligned({alignment})));\n"
        get = f"*(global const {name}_aligned8*)({name}_ptr + {at})"
        put = f"*(global {name}_aligned8*)({name}_ptr + {at}) = v_"
    elif view.is_contiguous(-1, 8):
        get = f"vload8(0, {name}_ptr + {at})"
        put = f"vstore8(v_, 0, {name}_ptr + {at})"
    if view.patches and view.is_contiguous(-1, 8):
        get = f"{at} < 0 ? ({name}_t8)0 : {get}"
    text = f"{declaration}#define {name}_get8(b, i, j) ({get})\n"
    if view.written:
        text += (
            f"#define {name}_put8(b, i, j, raw) "
            f"do {{ const {name}_t8 v_ = (raw); {put}; }} while (0)\n"
        )
    return text


def absent_macros(name: str, neutral: int) -> str:
    """Lets a kernel read a scale or zero point that the problem lacks."""
    return f"""\
#define HAS_{name} 0
#define {name}_load(b, i, j) ((real){neutral})
#define {name}_load_int(b, i, j) {neutral}
#define {name}_load8(b, i, j) ((real8){neutral})
"""
