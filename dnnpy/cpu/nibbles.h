// How gemm_stream multiplies packed 4-bit integers, by the fewest instructions that the CPU has.
// `decode_step` gives a weight's value plus NIBBLE_BIAS. That and the zero point leave through
// sum(x * (q - zero)) = sum(x * q) - zero * sum(x), once for each piece of K.

#if HAS_AVX512
// A shift, and a look-up in a register, which heeds the low four bits. Values round 0 cancel less.
#define NIBBLE_BIAS (SIGN_NIBBLE - 8)
#define NIBBLE_VALUES                                                                \
    (SIGN_NIBBLE ? (float16)(0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1) \
                 : (float16)(-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7))
float16 look_up(float16 table, int16 indices) __asm__("llvm.x86.avx512.permvar.sf.512");
#define decode_step(words, j) look_up(NIBBLE_VALUES, as_int16((words) >> 4 * (j)))
#define arrange_eight(row, i)
#else
// A mask and a conversion. Nibble j is not shifted down, so it reads 16^j times too large, and its
// src value is divided by as much beforehand.
#define NIBBLE_BIAS SIGN_NIBBLE

// Nibble 7 is shifted, since its top bit would read as a sign.
INLINE floats decode_step(uints words, int j) {
    words ^= SIGN_NIBBLE * 0x11111111u;
    return convert_to(floats, bits_as(ints, j == 7 ? words >> 28 : words & 15u << 4 * j));
}
INLINE void arrange_eight(SrcRow* row, int i) {
    row->eights[i] *= (float8)(1, 0x1p-4f, 0x1p-8f, 0x1p-12f, 0x1p-16f, 0x1p-20f, 0x1p-24f, 1);
}
#endif

INLINE float sum_of_eight(float8 v) {
    const float4 halves = v.lo + v.hi;
    return (halves.x + halves.z) + (halves.y + halves.w);
}

// Dividing by 16^j could underflow, and the two sums could overflow or give inf - inf.
INLINE bool has_extreme_values(const SrcRow* row, int depth) {
    floats sizes = 0;
    ROLLED for (int v = 0; v < CEIL_DIV(depth, LANES); v++)
        sizes += bits_as(floats, bits_as(ints, row->vectors[v]) & 0x7fffffff);
#if LANES == 16
    const float size = sum_of_eight(sizes.lo + sizes.hi);
#else
    const float size = sum_of_eight(sizes);
#endif
    return size != 0 && !(size > 0x1p-80f && size < 0x1p100f);
}

// The slow way for such a row. It leaves zeros for the fast one.
INLINE void multiply_directly(PARAMS, SumsRow* sums, SrcRow* row, Tile tile, idx start, idx stop) {
    ROLLED for (idx k = start; k < stop; row->at[k++ - start] = 0)
        ROLLED for (int v = 0; v < CEIL_DIV(tile.columns, LANES); v++) {
            const idx b = tile.b, n = tile.n + LANES * v;
            const floats stored = nibble_row(nibble_words(b, k & ~7, n), k & 7);
            const floats zero = weights_zeros(ARGS, b, k, n), factor = weights_factors(ARGS, b, k, n);
            sums->vectors[v] += row->at[k - start] * ((stored - zero) * factor);
        }
}

typedef float PieceTotals[DEPTH / PIECE + 2];

INLINE void prepare_for_nibbles(SrcRow* row, float* totals, idx start, idx stop) {
    ROLLED for (idx k = start; k < stop;) {
        float8 total = 0;
        ROLLED for (const idx end = piece_end(k, stop); k < end; k += 8) {
            total += row->eights[(k - start) >> 3];
            arrange_eight(row, (k - start) >> 3);
        }
        *totals++ = -sum_of_eight(total);
    }
}
