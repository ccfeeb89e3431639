// The CPU gemm for any types and layouts: it dequantizes both operands into the caches, and
// multiplies them from there. The tile and its parameters are in tile.h.
//
//                          PANEL
//                         +--+--+- - - - - -+
//                   DEPTH |  |  |  weights  |   each half of the panel stays in L1
//                         +--+--+- - - - - -+
//              DEPTH
//            +-------+    +--+--------------+
//     HEIGHT |.......|    |##|              |   ## HEIGHT x 16 sums, in registers
//            |  src  |    +--+    sums      |
//     TILE_M | in L2 |    |                 |
//            +-------+    +-----------------+
//                                TILE_N
//
//   HEIGHT               rows of the register tile, at most 6
//   WEIGHTS_BY_COLUMNS   K is contiguous, so 8 x 8 squares are loaded along it and transposed

#include "cpu/tile.h"

typedef term8 HalfPanel[DEPTH][2];
#define PANEL_AT(k, v) panel[(v) / 2][k][(v) % 2]

#if WEIGHTS_BY_COLUMNS
INLINE void transpose(term8 v[8]) {
    term8 pairs[8], quads[8];
    UNROLLED for (int i = 0; i < 8; i += 2) {
        pairs[i] = __builtin_shufflevector(v[i], v[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        pairs[i + 1] = __builtin_shufflevector(v[i], v[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    UNROLLED for (int i = 0; i < 8; i += 2) {
        const term8 a = pairs[i / 4 * 4 + i / 2 % 2], b = pairs[i / 4 * 4 + i / 2 % 2 + 2];
        quads[i] = __builtin_shufflevector(a, b, 0, 1, 8, 9, 4, 5, 12, 13);
        quads[i + 1] = __builtin_shufflevector(a, b, 2, 3, 10, 11, 6, 7, 14, 15);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        v[i] = (term8)(quads[i].lo, quads[i + 4].lo);
        v[i + 4] = (term8)(quads[i].hi, quads[i + 4].hi);
    }
}
#endif

#if NIBBLE_WORDS || WEIGHTS_BY_COLUMNS
// Rows k..k+7 of columns n..n+7, as stored.
INLINE void load_square(PARAMS, term8 rows[8], idx b, idx k, idx n) {
#if NIBBLE_WORDS
    const uint8 words = nibble_words(nibble_bytes(b, k, n));
    UNROLLED for (int j = 0; j < 8; j++) rows[j] = nibble_row(words, j);
#else
    UNROLLED for (int c = 0; c < 8; c++)
        rows[c] = adjacent_weights8(weights_offset(b, k, N % 8 ? SMALLER(n + c, N - 1) : n + c));
    transpose(rows);
#endif
}

INLINE void fill_panel(PARAMS, HalfPanel* panel, idx b, idx start, idx stop, idx first_column) {
    ROLLED for (int v = 0; v < VECTORS; v++) {
        const idx n = first_column + 8 * v;
        if (n >= N) {
            ROLLED for (idx k = start; k < stop; k++) PANEL_AT(k - start, v) = 0;
            continue;
        }
        ROLLED for (idx k = start; k < stop;) {
            const term8 zero = weights_zeros8(ARGS, b, k, n);
            const term8 factor = weights_factors8(ARGS, b, k, n);
            const idx end = piece_end(k, stop);
            ROLLED for (; k + 8 <= end; k += 8) {
                term8 rows[8];
                load_square(ARGS, rows, b, k, n);
                UNROLLED for (int j = 0; j < 8; j++)
                    PANEL_AT(k - start + j, v) = (rows[j] - zero) * factor;
            }
            if (K % 8)
                ROLLED for (; k < end; k++)
                    PANEL_AT(k - start, v) = (weights8(ARGS, b, k, n) - zero) * factor;
        }
    }
}
#else
INLINE void fill_panel(PARAMS, HalfPanel* panel, idx b, idx start, idx stop, idx n) {
    ROLLED for (idx k = start; k < stop;) {
        term8 zeros[VECTORS], factors[VECTORS];
        ROLLED for (int v = 0; v < VECTORS; v++) {
            zeros[v] = weights_zeros8(ARGS, b, k, n + 8 * v);
            factors[v] = weights_factors8(ARGS, b, k, n + 8 * v);
        }
        ROLLED for (const idx end = piece_end(k, stop); k < end; k++) {
            prefetch_element(weights, weights_offset(b, k + 16, n));
            prefetch_element(weights, weights_offset(b, k + 16, n + PANEL / 2));
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                term8 value = weights8(ARGS, b, k, n + 8 * v);
                if (HAS_weights_zero_points) value -= zeros[v];
                PANEL_AT(k - start, v) = HAS_weights_scales ? value * factors[v] : value;
            }
        }
    }
}
#endif

// A tile of one or two rows spans the whole panel, or each sum would wait for its last addition.
#define WIDTH (HEIGHT <= 2 ? 4 : 2)

INLINE void multiply(SumsRow* sums, int vector, const SrcRow* src, HalfPanel* panel, int depth) {
    term8 partial[HEIGHT][WIDTH];
    UNROLLED for (int m = 0; m < HEIGHT; m++)
        UNROLLED for (int v = 0; v < WIDTH; v++) partial[m][v] = 0;
#pragma unroll 4
    for (int k = 0; k < depth; k++)
        UNROLLED for (int m = 0; m < HEIGHT; m++)
            UNROLLED for (int v = 0; v < WIDTH; v++) partial[m][v] += src[m].at[k] * PANEL_AT(k, v);
    UNROLLED for (int m = 0; m < HEIGHT; m++)
        UNROLLED for (int v = 0; v < WIDTH; v++) sums[m][vector + v] += partial[m][v];
}

CPU_KERNEL void gemm_blocked(PARAMS) {
    SrcRow src[MAX_M] CACHE_ALIGNED;
    SumsRow sums[MAX_M] CACHE_ALIGNED;
    HalfPanel panel[2] CACHE_ALIGNED;
    const Tile tile = own_tile(ARGS);
    const int padded_rows = CEIL_DIV(tile.rows, HEIGHT) * HEIGHT;

    clear_sums(sums, tile, padded_rows);
    ROLLED for (idx start = 0; start < K; start += DEPTH) {
        const int depth = SMALLER(DEPTH, K - start);
        pack_src(ARGS, src, tile, padded_rows, start, depth);
        ROLLED for (int n = 0; n < tile.columns; n += PANEL) {
            fill_panel(ARGS, panel, tile.b, start, start + depth, tile.n + n);
            ROLLED for (int v = 0; v < VECTORS && n + 8 * v < tile.columns; v += WIDTH)
                ROLLED for (int m = 0; m < padded_rows; m += HEIGHT)
                    multiply(sums + m, n / 8 + v, src + m, panel + v / 2, depth);
        }
    }
    store_sums(ARGS, sums, tile);
}
