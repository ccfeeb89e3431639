// The CPU gemm for a few rows: weights go from memory straight into the multiply-adds, and scales
// apply once to each piece of K. The tile and its parameters are in tile.h.
//
//                          PANEL
//                         +-----+- - - - - -+
//                   PIECE |.....|           |
//                   DEPTH |     |  weights  |   read once for each strip of src
//                         +-----+- - - - - -+
//              DEPTH
//            +-------+    +-----+-----------+
//      strip |.......|    |#####|   sums    |   ## in registers: 1 or 2 rows x 32, 3 or 4 x 16
//     TILE_M |  src  |    +-----+           |
//            +-------+    +-----------------+
//                                TILE_N
//
//   HEIGHTS          bit h is set if there is code for a strip of h rows; the tallest is HEIGHT
//   ROW_STRIDE       elements from one row of the weights to the next, without NIBBLE_WORDS
//   PREFETCH_BYTES   how far ahead the weights are requested
//
// A 4-bit weight costs a mask, a conversion and the multiply-add. Nibble j is not shifted down, so
// it reads 16^j times too large, and its src value is divided by as much beforehand. The zero point
// leaves through sum(x * (q - zero)) = sum(x * q) - zero * sum(x).

#include "cpu/tile.h"

#if NIBBLE_WORDS
typedef float PieceTotals[DEPTH / PIECE + 2];

// Nibble 7 is shifted, since its top bit would read as a sign.
#define NIBBLE(words, j) \
    convert_float8(as_int8((j) == 7 ? (words) >> 28 : (words) & 15u << 4 * (j)))

INLINE float sum_of_lanes(float8 v) {
    const float4 halves = v.lo + v.hi;
    return (halves.x + halves.z) + (halves.y + halves.w);
}

// Dividing by 16^j could underflow, and the two sums could overflow or give inf - inf.
INLINE bool has_extreme_values(const SrcRow* row, int depth) {
    float8 sizes = 0;
    for (int v = 0; v < CEIL_DIV(depth, 8); v++)
        sizes += as_float8(as_int8(row->vectors[v]) & 0x7fffffff);
    const float size = sum_of_lanes(sizes);
    return size != 0 && !(size > 0x1p-80f && size < 0x1p100f);
}

// The slow way for such a row. It leaves zeros for the fast one.
INLINE void multiply_directly(PARAMS, term8* sums, SrcRow* row, Tile tile, idx start, idx stop) {
    ROLLED for (idx k = start; k < stop; row->at[k++ - start] = 0)
        ROLLED for (int v = 0; v < CEIL_DIV(tile.columns, 8); v++) {
            const idx b = tile.b, n = tile.n + 8 * v;
            const float8 stored = nibble_row(nibble_words(nibble_bytes(b, k & ~7, n)), k & 7);
            const float8 zero = weights_zeros8(ARGS, b, k, n);
            sums[v] += row->at[k - start] * ((stored - zero) * weights_factors8(ARGS, b, k, n));
        }
}

INLINE void prepare_for_nibbles(SrcRow* row, float* totals, idx start, idx stop) {
    const float8 places = (float8)(1, 0x1p-4f, 0x1p-8f, 0x1p-12f, 0x1p-16f, 0x1p-20f, 0x1p-24f, 1);
    ROLLED for (idx k = start; k < stop;) {
        float8 total = 0;
        ROLLED for (const idx end = piece_end(k, stop); k < end; k += 8) {
            total += row->vectors[(k - start) >> 3];
            row->vectors[(k - start) >> 3] *= places;
        }
        *totals++ = sum_of_lanes(total);
    }
}
#else
typedef float PieceTotals[1];
#endif

typedef struct {
    SumsRow* sums;
    const SrcRow* src;
    PieceTotals* totals;
    idx b, start, stop;
} Strip;

// Fixed bounds let the loops unroll before `height` and `width` are known, in the caller.
#define EACH_ROW_OF_STRIP UNROLLED for (int m = 0; m < 4; m++) if (m < height)
#define EACH_VECTOR_OF_STRIP UNROLLED for (int v = 0; v < 4; v++) if (v < width)

INLINE void multiply(PARAMS, Strip strip, idx n, int vector, const int height, const int width) {
    const idx b = strip.b;
    int piece = 0;
    ROLLED for (idx first = strip.start, end; first < strip.stop; first = end, piece++) {
        end = piece_end(first, strip.stop);
#if PIECE && HAS_weights_scales
        prefetch_element(weights_scales, weights_scales_offset(b, first, n + 2 * PANEL));
#endif
#if PIECE && HAS_weights_zero_points
        prefetch_element(weights_zero_points, weights_zero_points_offset(b, first, n + 2 * PANEL));
#endif
        term8 partial[4][4], zeros[4], weights[4];
        EACH_ROW_OF_STRIP EACH_VECTOR_OF_STRIP partial[m][v] = 0;
#if NIBBLE_WORDS
        global const uchar* bytes = nibble_bytes(b, first, n);
        const long last = end - strip.start;
        ROLLED for (long k = first - strip.start; k < last; k += 8, bytes += 4 * PANEL) {
            EACH_VECTOR_OF_STRIP if (v % 2 == 0) prefetch_address(bytes + 32 * v + PREFETCH_BYTES);
            UNROLLED for (int j = 0; j < 8; j++) {
                EACH_VECTOR_OF_STRIP weights[v] = NIBBLE(nibble_words(bytes + 32 * v), j);
                EACH_ROW_OF_STRIP EACH_VECTOR_OF_STRIP
                    partial[m][v] += strip.src[m].at[k + j] * weights[v];
            }
        }
#if HAS_weights_zero_points || NIBBLE_BIAS
        EACH_VECTOR_OF_STRIP zeros[v] = weights_zeros8(ARGS, b, first, n + 8 * v) + NIBBLE_BIAS;
        EACH_ROW_OF_STRIP EACH_VECTOR_OF_STRIP partial[m][v] -= zeros[v] * strip.totals[m][piece];
#endif
#else
        // Vectors beyond the last column repeat it.
        long offsets[4];
        EACH_VECTOR_OF_STRIP {
            const idx column = N % PANEL ? SMALLER(n + 8 * v, (N - 1) / 8 * 8) : n + 8 * v;
            offsets[v] = weights_offset(b, 0, column);
            zeros[v] = weights_zeros8(ARGS, b, first, column);
        }
        ROLLED for (long k = first; k < end; k++) {
            EACH_VECTOR_OF_STRIP {
                const long offset = offsets[v] + k * ROW_STRIDE;
                if (v * weights_bits % 64 == 0)
                    prefetch_element(weights, offset + PREFETCH_BYTES * 8 / weights_bits);
                weights[v] = adjacent_weights8(offset) - zeros[v];
            }
            EACH_ROW_OF_STRIP EACH_VECTOR_OF_STRIP
                partial[m][v] += strip.src[m].at[k - strip.start] * weights[v];
        }
#endif
        EACH_VECTOR_OF_STRIP {
            const term8 factor = weights_factors8(ARGS, b, first, n + 8 * v);
            EACH_ROW_OF_STRIP strip.sums[m][vector + v] += partial[m][v] * factor;
        }
    }
}

// The lowest strip that there is code for and that covers `rows`, or else the tallest.
INLINE int strip_height(int rows) {
    UNROLLED for (int height = 1; height < HEIGHT; height++)
        if (HEIGHTS >> height & 1 && rows <= height) return height;
    return HEIGHT;
}

#define MULTIPLY_IF_HEIGHT(h, width)                     \
    if (HEIGHTS >> h & 1 && height == h)                 \
        ROLLED for (int v = 0; v < VECTORS; v += width) \
            multiply(ARGS, strip, tile.n + n + 8 * v, n / 8 + v, h, width)

CPU_KERNEL void gemm_stream(PARAMS) {
    SrcRow src[MAX_M] CACHE_ALIGNED;
    SumsRow sums[MAX_M] CACHE_ALIGNED;
    PieceTotals totals[MAX_M];
    const Tile tile = own_tile(ARGS);
    const int last_strip = (tile.rows - 1) / HEIGHT * HEIGHT;
    const int padded_rows = last_strip + strip_height(tile.rows - last_strip);

    clear_sums(sums, tile, padded_rows);
    ROLLED for (idx start = 0; start < K; start += DEPTH) {
        const int depth = SMALLER(DEPTH, K - start);
        pack_src(ARGS, src, tile, padded_rows, start, depth);
#if NIBBLE_WORDS
        ROLLED for (int m = 0; m < padded_rows; m++) {
            if (has_extreme_values(src + m, depth))
                multiply_directly(ARGS, sums[m], src + m, tile, start, start + depth);
            prepare_for_nibbles(src + m, totals[m], start, start + depth);
        }
#endif
        ROLLED for (int n = 0; n < tile.columns; n += PANEL)
            ROLLED for (int m = 0; m < tile.rows; m += HEIGHT) {
                const Strip strip = {sums + m, src + m, totals + m, tile.b, start, start + depth};
                const int height = strip_height(tile.rows - m);
                MULTIPLY_IF_HEIGHT(1, 4);
                MULTIPLY_IF_HEIGHT(2, 4);
                MULTIPLY_IF_HEIGHT(3, 2);
                MULTIPLY_IF_HEIGHT(4, 2);
            }
    }
    store_sums(ARGS, sums, tile);
}
