// The CPU gemm for any types and layouts: it dequantizes both operands into the caches, and
// multiplies them from there. The tile and its parameters are in tile.h.
//
//                          PANEL
//                         +--+--+- - - - - -+
//                   DEPTH |  |  |  weights  |   each slice of the panel stays in L1
//                         +--+--+- - - - - -+
//              DEPTH
//            +-------+    +--+--------------+
//     HEIGHT |.......|    |##|              |   ## HEIGHT x WIDTH vectors of sums, in registers
//            |  src  |    +--+    sums      |
//     TILE_M | in L2 |    |                 |
//            +-------+    +-----------------+
//                                TILE_N
//
//   HEIGHT, WIDTH        the register tile, in rows and vectors
//   SHORT_PAIRS          integer operands, less their zero points, fit in 16 bits
//   WEIGHTS_BY_COLUMNS   K is contiguous, so squares are loaded along it and transposed

#include "cpu/gemm/tile.h"

typedef operands Slice[DEPTH][WIDTH];
#define PANEL_AT(k, v) panel[(v) / WIDTH][k][(v) % WIDTH]
#define EACH_VECTOR_OF_PANEL for (int v = 0; v < VECTORS; v++)

#if WEIGHTS_BY_COLUMNS
// Fills the panel with the weights as they are stored. Columns beyond the last repeat it.
INLINE void transpose_panel(PARAMS, Slice* panel, idx b, idx start, idx stop, idx first_column) {
    ROLLED EACH_VECTOR_OF_PANEL {
        const idx n = first_column + LANES * v;
        idx k = start;
        ROLLED for (; k + LANES <= stop && n < N; k += LANES) {
            operands square[LANES];
            UNROLLED for (int c = 0; c < LANES; c++) {
                const idx column = N % LANES ? SMALLER(n + c, N - 1) : n + c;
                square[c] = adjacent_operands(weights, weights_offset(b, k, column));
            }
            transpose(square);
            UNROLLED for (int j = 0; j < LANES; j++) PANEL_AT(k - start + j, v) = square[j];
        }
        ROLLED for (; k < stop; k++)
            PANEL_AT(k - start, v) = K % LANES ? stored_weights(ARGS, b, k, n) : 0;
    }
}
#endif

INLINE void fill_panel(PARAMS, Slice* panel, idx b, idx start, idx stop, idx n) {
#if WEIGHTS_BY_COLUMNS
    transpose_panel(ARGS, panel, b, start, stop, n);
    if (!HAS_weights_zero_points && !HAS_weights_scales) return;
#endif
    ROLLED for (idx k = start; k < stop;) {
        operands zeros[VECTORS], scales[VECTORS];
        ROLLED EACH_VECTOR_OF_PANEL {
            zeros[v] = weights_zeros(ARGS, b, k, n + LANES * v);
            scales[v] = weights_scale_vector(ARGS, b, k, n + LANES * v);
        }
        const idx end = k_group_end(k, stop);
#if NIBBLE_WORDS
        ROLLED for (; k < end; k += 8)
            ROLLED EACH_VECTOR_OF_PANEL {
                const uints words = nibble_words(b, k, n + LANES * v);
                UNROLLED for (int j = 0; j < 8; j++)
                    PANEL_AT(k - start + j, v) = (nibble_row(words, j) - zeros[v]) * scales[v];
            }
#else
        ROLLED for (; k < end; k++)
            UNROLLED EACH_VECTOR_OF_PANEL {
                operands value = WEIGHTS_BY_COLUMNS ? PANEL_AT(k - start, v)
                                                 : stored_weights(ARGS, b, k, n + LANES * v);
                if (HAS_weights_zero_points) value -= zeros[v];
                PANEL_AT(k - start, v) = HAS_weights_scales ? value * scales[v] : value;
            }
#endif
    }
}

// Requests part `part` of `parts` of a panel's weights, so that they arrive during the multiplies.
INLINE void request_panel(PARAMS, idx b, idx start, idx n, int part, int parts) {
    const int line = 512 / weights_bits;
    const int runs = WEIGHTS_BY_COLUMNS ? PANEL : NIBBLE_WORDS ? DEPTH / 8 : DEPTH;
    const int share = CEIL_DIV(runs, parts);
    ROLLED for (int run = part * share; run < SMALLER(part * share + share, runs); run++) {
        const long first = WEIGHTS_BY_COLUMNS ? weights_offset(b, start, n + run)
                                              : weights_offset(b, start + run * (DEPTH / runs), n);
        UNROLLED for (int i = 0; i < DEPTH * PANEL / runs; i += line)
            prefetch_to_level(address_of(weights, first + i), 2);
    }
}

// The same for a strip's next block of src, of which each panel requests some rows.
INLINE void request_src(PARAMS, Tile tile, int strip, idx start, int panel) {
    ROLLED for (int m = panel; m < HEIGHT; m += CEIL_DIV(tile.columns, PANEL))
        UNROLLED for (int i = 0; i < DEPTH; i += 512 / src_bits)
            prefetch_to_level(address_of(src, src_offset(tile.b, tile.m + strip + m, start) + i), 2);
}

#if SHORT_PAIRS
// Two neighbours along K share a 32-bit lane, which x86 multiplies and adds in one instruction.
#define STEPS(depth) CEIL_DIV(depth, 2)

INLINE void pair_src(SrcRow* src, int rows, int depth) {
    ROLLED for (int m = 0; m < rows; m++)
        ROLLED for (int v = 0; v < CEIL_DIV(depth, LANES); v++)
            src[m].narrowed[v] = convert_to(WIDE(short), src[m].vectors[v]);
}

INLINE void pair_panel(Slice* panel, int depth) {
    ROLLED for (int k = 0; k < depth; k += 2)
        UNROLLED EACH_VECTOR_OF_PANEL {
            const ints next = k + 1 == depth ? 0 : PANEL_AT(k + 1, v);
            PANEL_AT(k / 2, v) = (PANEL_AT(k, v) & 0xffff) | next << 16;
        }
}

INLINE ints product(int x, ints weights) {
    const shorts left = bits_as(shorts, (ints)x), right = bits_as(shorts, weights);
    // PoCL's compiler does not recognize the portable form.
#if LANES == 16 && defined(__AVX512BW__)
    return __builtin_ia32_pmaddwd512(left, right);
#elif LANES == 8 && defined(__AVX2__)
    return __builtin_ia32_pmaddwd256(left, right);
#else
    typedef int widened __attribute__((ext_vector_type(2 * LANES)));
    const widened both = convert_to(widened, left) * convert_to(widened, right);
    return both.even + both.odd;
#endif
}
#else
#define STEPS(depth) (depth)
#define pair_src(src, rows, depth)
#define pair_panel(panel, depth)
#define product(x, weights) ((x) * (weights))
#endif

#define EACH_REGISTER \
    UNROLLED for (int m = 0; m < HEIGHT; m++) UNROLLED for (int v = 0; v < WIDTH; v++)

INLINE void multiply(SumsRow* sums, int vector, const SrcRow* src, Slice slice, int depth) {
    operands partial[HEIGHT][WIDTH];
    EACH_REGISTER {
        partial[m][v] = 0;
        prefetch_to_level(&sums[m].vectors[vector + v], 1);
    }
    // Unrolled, the steps get reordered, and no longer fit the registers.
    ROLLED for (int k = 0; k < STEPS(depth); k++)
        EACH_REGISTER partial[m][v] += product(src[m].at[k], slice[k][v]);
    EACH_REGISTER sums[m].vectors[vector + v] += partial[m][v];
}

CPU_KERNEL void gemm_blocked(PARAMS) {
    SrcRow src[MAX_M] CACHE_ALIGNED;
    SumsRow sums[MAX_M] CACHE_ALIGNED;
    Slice panel[VECTORS / WIDTH] CACHE_ALIGNED;
    const Tile tile = own_tile(ARGS);
    const int strips = CEIL_DIV(tile.rows, HEIGHT), padded_rows = strips * HEIGHT;

    clear_sums(sums, tile, padded_rows);
    ROLLED for (idx start = 0; start < K; start += DEPTH) {
        const int depth = SMALLER(DEPTH, K - start);
        pack_src(ARGS, src, tile, padded_rows, start, depth);
        pair_src(src, padded_rows, depth);
        ROLLED for (int n = 0; n < tile.columns; n += PANEL) {
            fill_panel(ARGS, panel, tile.b, start, start + depth, tile.n + n);
            pair_panel(panel, depth);
            const bool is_last = n + PANEL >= tile.columns;
            const idx next_k = is_last ? start + DEPTH : start;
            const idx next_n = is_last ? tile.n : tile.n + n + PANEL;
            ROLLED for (int v = 0; v < VECTORS && n + LANES * v < tile.columns; v += WIDTH)
                ROLLED for (int s = 0; s < strips; s++) {
                    if (next_k < K)
                        request_panel(ARGS, tile.b, next_k, next_n, v / WIDTH * strips + s,
                                      VECTORS / WIDTH * strips);
                    const int m = s * HEIGHT;
                    if (src_has_runs && v == 0 && start + DEPTH < K)
                        request_src(ARGS, tile, m, start + DEPTH, n / PANEL);
                    multiply(sums + m, n / LANES + v, src + m, panel[v / WIDTH], depth);
                }
        }
    }
    store_sums(ARGS, sums, tile);
}
