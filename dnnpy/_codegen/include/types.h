// Index and value types, and the conversions of every element type.
//
// decode_T takes T's stored bits to a number, and encode_T a `real` to them: one rounding, to
// nearest even. Integers saturate, and NaN gives 0. The *8 forms take eight lanes.
// Nothing here needs cl_khr_fp16.

#define INLINE static inline __attribute__((always_inline))

#if HUGE_INDICES
typedef long idx;
typedef ulong uidx;
#else
typedef int idx;
typedef uint uidx;
#endif

#if USES_F64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double real;
typedef double8 real8;
#define REAL(literal) (literal)
#define convert_real8 convert_double8

// Rounds to odd, so that a second rounding, to a narrower type, acts as the only one.
INLINE float narrow(double x) {
    const float truncated = convert_float_rtz(x);
    return as_float(as_uint(truncated) | (x == x && truncated != x));
}
#else
typedef float real;
typedef float8 real8;
#define REAL(literal) (literal##f)
#define convert_real8 convert_float8
#define narrow(x) (x)
#endif

#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define EACH_LANE(type, f, v) \
    (type)(f((v).s0), f((v).s1), f((v).s2), f((v).s3), f((v).s4), f((v).s5), f((v).s6), f((v).s7))

// 4-bit elements: the even one lies in the low half of its byte.
INLINE uchar get_nibble(global const uchar* bytes, long i) {
    return bytes[i >> 1] >> (i & 1) * 4 & 15;
}
INLINE uchar8 get_nibbles8(global const uchar* bytes) {
    const uchar4 v = (uchar4)(bytes[0], bytes[1], bytes[2], bytes[3]);
    return v.s00112233 >> (uchar8)(0, 4, 0, 4, 0, 4, 0, 4) & (uchar)15;
}
// No other work-item may write the other half of the byte in the same launch.
INLINE void put_nibble(global uchar* bytes, long i, uchar code) {
    bytes[i >> 1] = i & 1 ? (bytes[i >> 1] & 15) | code << 4 : (bytes[i >> 1] & 0xf0) | code;
}

#define decode_f64(v) (v)
#define decode_f32(v) (v)
#define decode_s64(v) (v)
#define decode_s32(v) (v)
#define decode_s8(v) (v)
#define decode_u8(v) (v)
#define decode_u4(v) (v)
#define decode_s4(v) (((int)(v) ^ 8) - 8)
#define decode_bf16(v) as_float((uint)(v) << 16)
#define decode8_f64(v) (v)
#define decode8_f32(v) (v)
#define decode8_s32(v) (v)
#define decode8_s8(v) (v)
#define decode8_u8(v) (v)
#define decode8_u4(v) (v)
#define decode8_s4(v) ((convert_int8(v) ^ 8) - 8)
#define decode8_bf16(v) as_float8(convert_uint8(v) << 16)

INLINE float decode_f16(ushort v) { return vload_half(0, (const half*)&v); }
#ifdef __F16C__  // PoCL, whose vload_half8 is a function call
INLINE float8 decode8_f16(ushort8 v) { return __builtin_ia32_vcvtph2ps256(as_short8(v)); }
#else
INLINE float8 decode8_f16(ushort8 v) { return vload_half8(0, (const half*)&v); }
#endif
#define decode_f8_e5m2(v) decode_f16((ushort)(v) << 8)
#define decode8_f8_e5m2(v) decode8_f16(convert_ushort8(v) << 8)

// The fields, moved to their places in an f16, differ from the value by a power of two.
#if CONVERTS_FP8
// The two low bytes, as a pair of f16.
INLINE uint widen_e4m3(uint bytes) {
    uint pair;
    __asm__("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((ushort)bytes));
    return pair;
}
INLINE float decode_f8_e4m3(uchar v) { return decode_f16(widen_e4m3(v)); }
#else
INLINE float decode_f8_e4m3(uchar v) {
    return (v & 127) == 127 ? NAN : decode_f16((v & 128) << 8 | (v & 127) << 7) * 0x1p8f;
}
#endif
INLINE float8 decode8_f8_e4m3(uchar8 bytes) {
    const ushort8 v = convert_ushort8(bytes), magnitude = v & (ushort)127;
    const ushort8 bits = (v ^ magnitude) << 8 | magnitude << 7;
    return decode8_f16(magnitude == (ushort)127 ? (ushort8)0x7e00 : bits) * 0x1p8f;
}
INLINE float decode_f4_e2m1(uchar v) { return decode_f16((v & 8) << 12 | (v & 7) << 9) * 0x1p14f; }
INLINE float8 decode8_f4_e2m1(uchar8 bytes) {
    const ushort8 v = convert_ushort8(bytes);
    return decode8_f16((v & (ushort)8) << 12 | (v & (ushort)7) << 9) * 0x1p14f;
}
// The code 255 makes an infinity, and that times 0 a NaN.
INLINE float decode_e8m0(uchar v) {
#if NVIDIA_SM
    const float power = as_float(max((uint)v << 23, 1u << 22));
    return fma(power, 0.0f, power);
#else
    return v == 255 ? NAN : as_float(v ? (uint)v << 23 : 1u << 22);
#endif
}
INLINE float8 decode8_e8m0(uchar8 v) { return EACH_LANE(float8, decode_e8m0, v); }

#define encode_f64(x) (x)
#define encode8_f64(x) (x)
#define encode_f32(x) ((float)(x))
#define encode8_f32(x) convert_float8(x)

#define INTEGER_ENCODER(name, type, low, high, mask)                                      \
    INLINE type encode_##name(real x) {                                                   \
        return (int)rint(x == x ? clamp(x, (real)(low), (real)(high)) : (real)0) & (mask); \
    }
#define INTEGER_ENCODER8(name, type, low, high, mask)                                     \
    INLINE type##8 encode8_##name(real8 x) {                                              \
        const real8 fitted = x == x ? clamp(x, (real)(low), (real)(high)) : (real8)0;     \
        return convert_##type##8(convert_int8(rint(fitted)) & (mask));                    \
    }
INTEGER_ENCODER(s8, char, -128, 127, -1)
INTEGER_ENCODER(u8, uchar, 0, 255, -1)
INTEGER_ENCODER(s4, uchar, -8, 7, 15)
INTEGER_ENCODER(u4, uchar, 0, 15, -1)
INTEGER_ENCODER8(s4, uchar, -8, 7, 15)
INTEGER_ENCODER8(u4, uchar, 0, 15, -1)
#if NVIDIA_SM >= 75 && !USES_F64
// The first instruction saturates and makes NaN 0, and the second packs two bytes.
#define PACKING_ENCODER(name, type)                                                                  \
    INLINE uint encode4_##name(float4 x) {                                                           \
        uint word;                                                                                   \
        __asm__("{ .reg .s32 a, b, c, d; .reg .b32 high; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; " \
                "cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4; cvt.pack.sat." #name ".s32.b32 high, d, c, 0; " \
                "cvt.pack.sat." #name ".s32.b32 %0, b, a, high; }"                                   \
                : "=r"(word) : "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w));                              \
        return word;                                                                                 \
    }                                                                                                \
    INLINE type##8 encode8_##name(float8 x) { return as_##type##8((uint2)(encode4_##name(x.lo), encode4_##name(x.hi))); }
PACKING_ENCODER(s8, char)
PACKING_ENCODER(u8, uchar)
#else
INTEGER_ENCODER8(s8, char, -128, 127, -1)
INTEGER_ENCODER8(u8, uchar, 0, 255, -1)
#endif
INLINE int encode_s32(real x) {
    const real whole = x == x ? rint(x) : (real)0;
    return whole >= REAL(0x1p31) ? INT_MAX : whole <= REAL(-0x1p31) ? INT_MIN : (int)whole;
}

INLINE ushort encode_f16(real x) {
    ushort bits;
    vstore_half_rte(narrow(x), 0, (half*)&bits);
    return bits;
}
INLINE ushort encode_bf16(real x) {
    const uint bits = as_uint(narrow(x));
    return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : bits >> 16 | 0x40;
}

// The code of |x| in a small float type that has no largest value.
INLINE uint round_magnitude(float x, int mantissa_bits, int bias) {
    const uint bits = as_uint(x) & 0x7fffffff, dropped = 23 - mantissa_bits;
    if (bits < (uint)(128 - bias) << 23)
        return (uint)rint(fabs(x) * (1 << (bias - 1 + mantissa_bits)));
    const uint rounded = (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
    return rounded - ((127 - bias) << mantissa_bits);
}
#define SIGN_BIT(x, place) (as_uint(narrow(x)) >> 31 << (place))
INLINE uchar encode_f8_e5m2(real x) {
    return SIGN_BIT(x, 7) | (x == x ? min(round_magnitude(narrow(x), 2, 15), 0x7cu) : 0x7e);
}
INLINE uchar encode_f8_e4m3(real x) {
    return SIGN_BIT(x, 7) | min(round_magnitude(narrow(x), 3, 7), 0x7fu);
}
INLINE uchar encode_f4_e2m1(real x) {
    return x == x ? SIGN_BIT(x, 3) | min(round_magnitude(narrow(x), 1, 1), 7u) : SIGN_BIT(x, 3) ^ 8;
}
INLINE uchar encode_e8m0(real x) {
    const uint bits = as_uint(narrow(x));
    return bits == 0 || bits >= 0x7f800000 ? 255 : bits < 3 << 21 ? 0 : (bits + (1 << 22)) >> 23;
}

#define LANEWISE_ENCODER(name, type) \
    INLINE type##8 encode8_##name(real8 x) { return EACH_LANE(type##8, encode_##name, x); }
LANEWISE_ENCODER(s32, int)
LANEWISE_ENCODER(f8_e5m2, uchar)
LANEWISE_ENCODER(f8_e4m3, uchar)
LANEWISE_ENCODER(f4_e2m1, uchar)
LANEWISE_ENCODER(e8m0, uchar)
#if USES_F64
LANEWISE_ENCODER(f16, ushort)
LANEWISE_ENCODER(bf16, ushort)
#elif NVIDIA_SM >= 80
#define PAIRWISE_ENCODER(name)                                                         \
    INLINE uint encode2_##name(float low, float high) {                                \
        uint pair;                                                                     \
        __asm__("cvt.rn." #name "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low)); \
        return pair;                                                                   \
    }                                                                                  \
    INLINE ushort8 encode8_##name(float8 x) {                                          \
        return as_ushort8((uint4)(encode2_##name(x.s0, x.s1), encode2_##name(x.s2, x.s3), \
                                  encode2_##name(x.s4, x.s5), encode2_##name(x.s6, x.s7))); \
    }
PAIRWISE_ENCODER(f16)
PAIRWISE_ENCODER(bf16)
#else
INLINE ushort8 encode8_f16(float8 x) {
    ushort8 bits;
    vstore_half8_rte(x, 0, (half*)&bits);
    return bits;
}
INLINE ushort8 encode8_bf16(float8 x) {
    const uint8 bits = as_uint8(x);
    return convert_ushort8(x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : bits >> 16 | 0x40);
}
#endif
