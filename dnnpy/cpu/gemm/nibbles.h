// How gemm_stream multiplies packed 4-bit integers, by the fewest instructions that the CPU has.
// A word takes NIBBLE_STEPS steps. `decode_step` gives a weight's value plus NIBBLE_BIAS. That and
// the zero point leave through sum(x * (q - zero)) = sum(x * q) - zero * sum(x), once for each
// group along K. `arranged` turns eight values of src into the steps' multipliers.
//
//   ZEN4         the CPU is AMD's Zen 4 or later
//   BF16_PAIRS   it is, and src's values are bf16 numbers, or fpmath lets them be rounded to such

#if BF16_PAIRS
#define PACKING 2
#include "cpu/gemm/dot_products.h"
#endif

// Values round 0 cancel less.
#define CENTRED_NIBBLES                                                              \
    (SIGN_NIBBLE ? (float16)(0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1) \
                 : (float16)(-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7))

#if HAS_weights_codebook
#define NIBBLE_BIAS 0
#define decode_step(words, j) decoded(bits_as(ints, (words) >> 4 * (j)))
#define arranged(x) (x)

#elif HAS_AVX512 && BF16_PAIRS
// Nibbles j and j + 4 are looked up together, as a pair of bf16 numbers. One instruction adds both
// exact products to an f32 sum, and takes no longer than a multiply-add.
#define NIBBLE_STEPS 4
#define NIBBLE_BIAS (SIGN_NIBBLE - 8)
shorts look_up_pairs(shorts table, shorts indices) __asm__("llvm.x86.avx512.permvar.hi.512");

INLINE floats decode_step(uints words, int j) {
    const short16 values = convert_to(short16, as_int16(CENTRED_NIBBLES) >> 16);
    union { short16 halves[2]; shorts all; } table = {{values, values}};  // A fifth bit is heeded.
    return bits_as(floats, look_up_pairs(table.all, bits_as(shorts, words >> 4 * j)));
}
INLINE float4 arranged(float8 x) { return as_float4(as_uint4(x.lo) >> 16 | as_uint4(x.hi)); }

#define add_step(sum, x, weights) \
    sum = add_dot(sum, bits_as(ints, (floats)(x)), bits_as(ints, weights))

#elif HAS_AVX512 && ZEN4
// A mask alone: read as a float, nibble j is the subnormal q * 16^j * 2^-149, which this CPU
// multiplies at full speed. Its src value makes up for all of that factor but 1 / SUM_FACTOR.
#define NIBBLE_BIAS SIGN_NIBBLE
#define SUM_FACTOR 0x1p64f
#define USUAL_SIZES 0x1p-50f, 0x1p40f

// Subnormals have room for six nibbles.
INLINE floats decode_step(uints words, int j) {
    words ^= SIGN_NIBBLE * 0x11111111u;
    return bits_as(floats, j < 6 ? words & 15u << 4 * j : words >> 4 * j & 15);
}
#define arranged(x) \
    ((x) * (float8)(0x1p85f, 0x1p81f, 0x1p77f, 0x1p73f, 0x1p69f, 0x1p65f, 0x1p85f, 0x1p85f))

#elif HAS_AVX512
// A shift, and a look-up in a register.
#define NIBBLE_BIAS (SIGN_NIBBLE - 8)
#define decode_step(words, j) look_up(CENTRED_NIBBLES, as_int16((words) >> 4 * (j)))
#define arranged(x) (x)

#else
// A mask and a conversion. Nibble j is not shifted down, so it reads 16^j times too large, and its
// src value is divided by as much beforehand.
#define NIBBLE_BIAS SIGN_NIBBLE

// Nibble 7 is shifted, since its top bit would read as a sign.
INLINE floats decode_step(uints words, int j) {
    words ^= SIGN_NIBBLE * 0x11111111u;
    return convert_to(floats, bits_as(ints, j == 7 ? words >> 28 : words & 15u << 4 * j));
}
#define arranged(x) \
    ((x) * (float8)(1, 0x1p-4f, 0x1p-8f, 0x1p-12f, 0x1p-16f, 0x1p-20f, 0x1p-24f, 1))
#endif

#ifndef NIBBLE_STEPS
#define NIBBLE_STEPS 8
#define add_step(sum, x, weights) sum += (x) * (weights)
#endif
#ifndef SUM_FACTOR
#define SUM_FACTOR 1
#define USUAL_SIZES 0x1p-80f, 0x1p100f
#endif

INLINE float sum_of_eight(float8 v) {
    const float4 halves = v.lo + v.hi;
    return (halves.x + halves.z) + (halves.y + halves.w);
}

// Arranged values could leave the range of f32, and the two sums could overflow or give inf - inf.
INLINE bool has_extreme_values(const SrcRow* row, int depth) {
    floats sizes = 0;
    ROLLED for (int v = 0; v < CEIL_DIV(depth, LANES); v++)
        sizes += bits_as(floats, bits_as(ints, row->vectors[v]) & 0x7fffffff);
#if LANES == 16
    const float size = sum_of_eight(sizes.lo + sizes.hi);
#else
    const float size = sum_of_eight(sizes);
#endif
    const float2 usual = (float2)(USUAL_SIZES);
    return size != 0 && !(size > usual.lo && size < usual.hi);
}

// The slow way for such a row. It leaves zeros for the fast one.
INLINE void multiply_directly(PARAMS, SumsRow* sums, SrcRow* row, Tile tile, idx start, idx stop) {
    ROLLED for (idx k = start; k < stop; row->at[k++ - start] = 0)
        ROLLED for (int v = 0; v < CEIL_DIV(tile.columns, LANES); v++) {
            const idx b = tile.b, n = tile.n + LANES * v;
            const floats stored = nibble_row(nibble_words(b, k & ~7, n), k & 7);
            sums->vectors[v] += row->at[k - start] * dequantized(stored, parameters_at(ARGS, b, k, n));
        }
}

typedef float KGroupTotals[DEPTH / K_GROUP + 2];

INLINE void prepare_for_nibbles(SrcRow* row, float* totals, idx start, idx stop) {
    typedef float Steps __attribute__((ext_vector_type(NIBBLE_STEPS), may_alias));
    ROLLED for (idx k = start; k < stop;) {
        float8 total = 0;
        ROLLED for (const idx end = k_group_end(k, stop); k < end; k += 8) {
            float8 x = row->eights[(k - start) >> 3];
            if (NIBBLE_STEPS == 4 && src_type == TYPE_f32) x = decode8_bf16(encode8_bf16(x));
            total += x;
            ((Steps*)row)[(k - start) >> 3] = arranged(x);
        }
        *totals++ = -sum_of_eight(total);
    }
}
