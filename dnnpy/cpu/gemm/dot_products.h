// x86's dot-product instructions, each with a twin in plain C. `add_dot` adds to each lane of its sums
// the products of that lane's PACKING values of src and of the weights.
//
//   PACKING                        2 for bf16, 4 for 8-bit integers
//   SRC_SIGNED, WEIGHTS_SIGNED     of those integers; only AMX takes two that are alike
//   SHORT_SUMS                     AVX2: sums are 16-bit, and hold 32 products with 4-bit weights
//   EMULATED                       the CPU lacks the instruction

// Intel's runtime takes no vector operand in assembly. PoCL may compile for an older CPU than it
// runs on, which rules out the intrinsics.
#if EMULATED || AMX || !(LANES == 16 ? HAS_AVX512 : defined(__AVX2__) || defined(__SPIR__))
#define IS_PLAIN_C 1
#endif

typedef char chars __attribute__((ext_vector_type(4 * LANES)));

#if PACKING == 2
typedef floats Dots;
#define widened(dots) (dots)

// The bf16 lies in the upper half.
INLINE ints rounded(floats x, const bool is_exact) {
    const ints bits = bits_as(ints, x);
    return is_exact ? bits : x == x ? bits + 0x7fff + (bits >> 16 & 1) : -1;
}
#define narrowed_bf16(x, is_exact) convert_to(WIDE(short), rounded(x, is_exact) >> 16)
#define paired(first, second, is_exact) \
    (bits_as(ints, bits_as(uints, rounded(first, is_exact)) >> 16) | (rounded(second, is_exact) & ~0xffff))

INLINE Dots plain_dot(Dots sums, ints src, ints weights) {
    sums += bits_as(floats, src & ~0xffff) * bits_as(floats, weights & ~0xffff);
    return sums + bits_as(floats, src << 16) * bits_as(floats, weights << 16);
}

#if IS_PLAIN_C
#define add_dot plain_dot
#elif defined(__SPIR__)
typedef __bf16 Pairs __attribute__((ext_vector_type(32)));
floats vdpbf16ps(floats sums, Pairs a, Pairs b) __asm__("llvm.x86.avx512bf16.dpbf16ps.512");
#define add_dot(sums, src, weights) vdpbf16ps(sums, bits_as(Pairs, src), bits_as(Pairs, weights))
#else
INLINE Dots vdpbf16ps(Dots sums, ints src, ints weights) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(src), "v"(weights));
    return sums;
}
#define add_dot vdpbf16ps
#endif

#else
#define byte_of(words, j, is_signed) \
    (is_signed ? (words) << (24 - 8 * (j)) >> 24 : (words) >> 8 * (j) & 255)
#define product_of(j) (byte_of(src, j, SRC_SIGNED) * byte_of(weights, j, WEIGHTS_SIGNED))

INLINE ints plain_dot(ints sums, ints src, ints weights) {
    return sums + product_of(0) + product_of(1) + product_of(2) + product_of(3);
}

#if SHORT_SUMS && IS_PLAIN_C
typedef shorts Dots;
INLINE Dots vpmaddubsw(ints weights, ints src) {
    const ints low = clamp(product_of(0) + product_of(1), (ints)SHRT_MIN, (ints)SHRT_MAX);
    const ints high = clamp(product_of(2) + product_of(3), (ints)SHRT_MIN, (ints)SHRT_MAX);
    return bits_as(shorts, (low & 0xffff) | high << 16);
}
#define add_dot(sums, src, weights) ((sums) + vpmaddubsw(weights, src))
#define widened(dots) ((bits_as(ints, dots) << 16 >> 16) + (bits_as(ints, dots) >> 16))

#elif SHORT_SUMS
typedef shorts Dots;
shorts vpmaddubsw(chars unsigned_bytes, chars signed_bytes) __asm__("llvm.x86.avx2.pmadd.ub.sw");
ints vpmaddwd(shorts a, shorts b) __asm__("llvm.x86.avx2.pmadd.wd");
#define add_dot(sums, src, weights) ((sums) + vpmaddubsw(bits_as(chars, weights), bits_as(chars, src)))
#define widened(dots) vpmaddwd(dots, (shorts)1)

#else
typedef ints Dots;
#define widened(dots) (dots)
#if IS_PLAIN_C
#define add_dot plain_dot
#else
#ifdef __SPIR__
ints vpdpbusd(ints sums, chars unsigned_bytes, chars signed_bytes) __asm__("llvm.x86.avx512.vpdpbusd.512");
#else
INLINE ints vpdpbusd(ints sums, chars unsigned_bytes, chars signed_bytes) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
    return sums;
}
#endif
#define add_dot(sums, src, weights)                                                      \
    (SRC_SIGNED ? vpdpbusd(sums, bits_as(chars, weights), bits_as(chars, src))       \
                : vpdpbusd(sums, bits_as(chars, src), bits_as(chars, weights)))
#endif
#endif
#endif

#if AMX
#include "cpu/gemm/amx.h"
#endif
