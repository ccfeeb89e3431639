// What the CPU gemms share. A work-group is one work-item, which computes one tile of dst in
// private memory, a block of K at a time, and then sends it through the epilogue.
// A strip is the few rows of a tile whose sums fit the registers.
//
//   TILE_M, TILE_N   the tile, chosen for each call so that every core has work
//   MAX_M, MAX_N     their bounds, which size the arrays
//   DEPTH            the block of K
//   K_GROUP          rows of the weights that share scales and zero points; 0 for all
//   SRC_BY_COLUMNS   src is contiguous along M
//   PANEL            columns of the weights that are read together: four vectors
//   NIBBLE_WORDS     the weights are u4 or s4, packed as `nibble_words` describes

#include "cpu/gemm/lanes.h"

#define VECTORS (PANEL / LANES)

OPERAND_LOADER(stored_src, src, K, LANES)
OPERAND_LOADER(stored_weights, weights, N, PANEL)
#if HAS_src_zero_points
OPERAND_LOADER(src_zeros, src_zero_points, K, LANES)
#else
#define src_zeros(params, b, m, k) ((operands)0)
#endif
#if HAS_src_scales && !INTEGER_OPERANDS
OPERAND_LOADER(src_scale_vector, src_scales, K, LANES)
#else
#define src_scale_vector(params, b, m, k) ((operands)1)
#endif
#if HAS_weights_zero_points
OPERAND_LOADER(weights_zeros, weights_zero_points, N, PANEL)
#else
#define weights_zeros(params, b, k, n) ((operands)0)
#endif
#if HAS_weights_scales && !INTEGER_OPERANDS
OPERAND_LOADER(weights_scale_vector, weights_scales, N, PANEL)
#else
#define weights_scale_vector(params, b, k, n) ((operands)1)
#endif

#if NIBBLE_WORDS
// Lane c holds rows k..k+7 of column n + c, lowest nibble first. The words of a panel's columns
// lie side by side, and those of the next 8 rows follow.
#define nibble_words(b, k, n) read_words(address_of(weights, weights_offset(b, k, n)))
#define SIGN_NIBBLE (weights_type == TYPE_s4 ? 8 : 0)
#define nibble_row(words, j) \
    convert_to(operands, bits_as(ints, ((words) >> 4 * (j) & 15) ^ SIGN_NIBBLE) - SIGN_NIBBLE)
#endif

typedef struct {
    idx b, m, n;
    int rows, columns;
} Tile;

// A cache line between rows keeps them from falling into one set of the cache.
typedef union {
    operand at[DEPTH + 16];
    term8 eights[DEPTH / 8];
    operands vectors[DEPTH / LANES];
    WIDE(short) narrowed[DEPTH / LANES];
} SrcRow;
typedef union {
    operands vectors[(MAX_N + 16) / LANES];
    term8 eights[MAX_N / 8];
} SumsRow;

INLINE Tile own_tile(PARAMS) {
    const idx m = get_global_id(1) * TILE_M, n = get_global_id(0) * TILE_N;
    return (Tile){get_global_id(2), m, n, SMALLER(TILE_M, M - m), SMALLER(TILE_N, N - n)};
}

// Whole strips of rows and whole panels are computed; what lies outside dst is never stored.
INLINE void clear_sums(SumsRow* sums, Tile tile, int padded_rows) {
    ROLLED for (int m = 0; m < padded_rows; m++)
        ROLLED for (int v = 0; v < CEIL_DIV(tile.columns, PANEL) * VECTORS; v++)
            sums[m].vectors[v] = 0;
}

// Where the run of rows that shares row k's scales and zero points ends.
INLINE idx k_group_end(idx k, idx limit) {
#if K_GROUP
    return SMALLER(k - k % K_GROUP + (long)K_GROUP, limit);
#else
    return limit;
#endif
}

#define REQUEST_PARAMETER(t)                                                        \
    UNROLLED for (int column = 0; column < PANEL; column += 512 / t##_bits)         \
        prefetch_to_level(address_of(t, t##_offset(b, k, n + column)), 2)

// The scales and zero points of a later panel's group.
INLINE void request_parameters(PARAMS, idx b, idx k, idx n) {
#if K_GROUP && HAS_weights_scales
    REQUEST_PARAMETER(weights_scales);
#endif
#if K_GROUP && HAS_weights_zero_points
    REQUEST_PARAMETER(weights_zero_points);
#endif
}

INLINE operands src_vector(PARAMS, idx b, idx m, idx k) {
    return (stored_src(ARGS, b, m, k) - src_zeros(ARGS, b, m, k)) * src_scale_vector(ARGS, b, m, k);
}

INLINE void pack_src(PARAMS, SrcRow* block, Tile tile, int padded_rows, idx start, int depth) {
#define EACH_ROW ROLLED for (int m = 0; m < tile.rows; m++)
#define EACH_VECTOR ROLLED for (int v = 0; v < CEIL_DIV(depth, LANES); v++)
#if SRC_BY_COLUMNS
    EACH_VECTOR EACH_ROW {
#else
    EACH_ROW EACH_VECTOR {
#endif
        const idx b = tile.b, row = tile.m + m, k = start + LANES * v;
        if (!SRC_BY_COLUMNS) prefetch_to_level(address_of(src, src_offset(b, row + 2, k)), 1);
        block[m].vectors[v] = src_vector(ARGS, b, row, k);
    }
    ROLLED for (int m = tile.rows; m < padded_rows; m++) EACH_VECTOR block[m].vectors[v] = 0;
}

INLINE void store_sums(PARAMS, SumsRow* sums, Tile tile) {
    ROLLED for (int row = 0; row < tile.rows; row++)
        ROLLED for (int v = 0; v < CEIL_DIV(tile.columns, 8); v++) {
            const idx b = tile.b, m = tile.m + row, n = tile.n + 8 * v;
            term8 sum = sums[row].eights[v];
#if EXACT_SUMS
            if (n + 8 <= N)
                dst_put8(b, m, n, sum);
            else
                ROLLED for (idx c = n; c < N; c++, sum = sum.s12345670)
                    dst_put(dst_offset(b, m, c), sum.s0);
#elif INTEGER_OPERANDS
            float8 scaled = convert_to(float8, sum) * src_scales_load(b, m, 0);
            if (n + 8 <= N)
                store_result8(scaled * weights_scales_load8(b, 0, n), b, m, n);
            else
                ROLLED for (idx c = n; c < N; c++, scaled = scaled.s12345670)
                    store_result(scaled.s0 * weights_scales_load(b, 0, c), b, m, c);
#else
            store_result_upto8(ARGS, sum, b, m, n);
#endif
        }
}
