// What the CPU gemms share. A work-group is one work-item, which computes one tile of dst in
// private memory, a block of K at a time, and then sends it through the epilogue.
// A strip is the few rows of a tile whose sums fit the registers.
//
//   TILE_M, TILE_N   the tile, chosen for each call so that every core has work
//   MAX_M, MAX_N     their bounds, which size the arrays
//   DEPTH            the block of K
//   K_GROUP          rows of the weights that share scales and zero points; 0 for all
//   SRC_BY_COLUMNS   src is contiguous along M
//   GATED            the epilogue starts with a Glu
//   PANEL            columns of the weights that are read together: four vectors
//   NIBBLE_WORDS     the weights are u4 or s4, packed as `nibble_words` describes

#include "cpu/gemm/lanes.h"
#include "_codegen/include/row_tiles.h"

#define VECTORS (PANEL / LANES)

OPERAND_LOADER(stored_src, src, K, LANES)
#if HAS_weights_codebook
LOADER(weights_codes, int, weights, N, PANEL)
#define decoded(codes) look_up(*(constant Table*)weights_codebook, codes)
#define stored_weights(params, b, k, n) decoded(weights_codes(params, b, k, n))
#define adjacent_weights(offset) decoded(adjacent_ints(weights_type, address_of(weights, offset)))
#else
OPERAND_LOADER(stored_weights, weights, N, PANEL)
#define decoded(codes) convert_to(operands, codes)
#define adjacent_weights(offset) adjacent_operands(weights, offset)
#endif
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
#if HAS_weights_super_scales
OPERAND_LOADER(weights_sub_scales, weights_scales, N, PANEL)
OPERAND_LOADER(weights_super_scale_vector, weights_super_scales, N, PANEL)
#define weights_scale_vector(params, b, k, n) \
    (weights_super_scale_vector(ARGS, b, k, n) * weights_sub_scales(ARGS, b, k, n))
#elif HAS_weights_scales && !INTEGER_OPERANDS
OPERAND_LOADER(weights_scale_vector, weights_scales, N, PANEL)
#else
#define weights_scale_vector(params, b, k, n) ((operands)1)
#endif
#if HAS_weights_super_mins
OPERAND_LOADER(weights_sub_mins, weights_mins, N, PANEL)
OPERAND_LOADER(weights_super_min_vector, weights_super_mins, N, PANEL)
#define weights_min_vector(params, b, k, n) \
    (weights_super_min_vector(ARGS, b, k, n) * weights_sub_mins(ARGS, b, k, n))
#elif HAS_weights_mins
OPERAND_LOADER(weights_min_vector, weights_mins, N, PANEL)
#else
#define HAS_weights_mins 0
#define weights_min_vector(params, b, k, n) ((operands)0)
#endif

// Those of LANES columns of the weights, in one group along K.
typedef struct { operands zeros, scales, mins; } Parameters;

INLINE Parameters parameters_at(PARAMS, idx b, idx k, idx n) {
    return (Parameters){weights_zeros(ARGS, b, k, n), weights_scale_vector(ARGS, b, k, n),
                        weights_min_vector(ARGS, b, k, n)};
}

INLINE operands dequantized(operands stored, Parameters parameters) {
    if (HAS_weights_zero_points) stored -= parameters.zeros;
    if (HAS_weights_scales) stored *= parameters.scales;
    return HAS_weights_mins ? stored + parameters.mins : stored;
}

#if NIBBLE_WORDS
// Lane c holds rows k..k+7 of column n + c, lowest nibble first. The words of a panel's columns
// lie side by side, and those of the next 8 rows follow.
#define nibble_words(b, k, n) read_words(address_of(weights, weights_offset(b, k, n)))
#define SIGN_NIBBLE (weights_type == TYPE_s4 ? 8 : 0)
#define nibble_row(words, j) \
    decoded(bits_as(ints, ((words) >> 4 * (j) & 15) ^ SIGN_NIBBLE) - SIGN_NIBBLE)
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

#define ENTER_TILE(tile)                                                      \
    ENTER_ROW_TILE(batch, top, get_global_id(2), get_global_id(1), TILE_M);   \
    const idx first_column = get_global_id(0) * TILE_N;                       \
    const Tile tile = {batch, top, first_column, SMALLER(TILE_M, M - top), SMALLER(TILE_N, N - first_column)}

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
#if K_GROUP && HAS_weights_mins
    REQUEST_PARAMETER(weights_mins);
#endif
}

INLINE operands src_vector(PARAMS, idx b, idx m, idx k) {
    return (stored_src(ARGS, b, m, k) - src_zeros(ARGS, b, m, k)) * src_scale_vector(ARGS, b, m, k);
}

#define EACH_ROW ROLLED for (int m = 0; m < tile.rows; m++)
#define EACH_VECTOR ROLLED for (int v = 0; v < CEIL_DIV(depth, LANES); v++)

#if src_has_gaps && !HAS_src_zero_points
#include "_codegen/include/patches.h"
#define RUN (src_has_runs ? LANES : 1)

// A convolution's src. Where its taps lie is worked out once, for all the rows.
INLINE void pack_rows(PARAMS, SrcRow* block, Tile tile, idx start, int depth) {
    Tap taps[DEPTH / RUN];
    const int count = CEIL_DIV(depth, LANES) * LANES / RUN;
    ROLLED for (int i = 0; i < count; i++) taps[i] = tap_at(ARGS, tile.b, start + RUN * i);
    const operands scale = src_scale_vector(ARGS, tile.b, tile.m, start);
    EACH_ROW {
        const Patch patch = patch_at(ARGS, tile.m + m);
        int i = 0;
#if !src_has_runs && SEPARABLE_PATCHES
        if (patch.gaps == BEYOND_K)  // Most patches touch no padding.
            _Pragma("unroll 8") for (; i < depth; i++)
                block[m].at[i] = src_decode(src_get(patch.start + taps[i].offset)) * scale.s0;
#endif
        ROLLED for (; i < count; i++) {
            const long offset = patch_offset(tile.b, patch, taps[i]);
            const bool exists = patch_has(tile.b, patch, taps[i]);
#if src_has_runs
            block[m].vectors[i] = exists ? adjacent_operands(src, offset) * scale : 0;
#else
            block[m].at[i] = exists ? src_decode(src_get(offset)) * scale.s0 : 0;
#endif
        }
    }
}
#else
INLINE void pack_rows(PARAMS, SrcRow* block, Tile tile, idx start, int depth) {
#if SRC_BY_COLUMNS
    EACH_VECTOR EACH_ROW {
#else
    EACH_ROW EACH_VECTOR {
#endif
        const idx b = tile.b, row = tile.m + m, k = start + LANES * v;
        if (!SRC_BY_COLUMNS) prefetch_to_level(address_of(src, src_offset(b, row + 2, k)), 1);
        block[m].vectors[v] = src_vector(ARGS, b, row, k);
    }
}
#endif

INLINE void pack_src(PARAMS, SrcRow* block, Tile tile, int padded_rows, idx start, int depth) {
    pack_rows(ARGS, block, tile, start, depth);
    ROLLED for (int m = tile.rows; m < padded_rows; m++) EACH_VECTOR block[m].vectors[v] = 0;
}

INLINE float8 real_sums(PARAMS, term8 sums, idx b, idx m, idx n) {
#if INTEGER_OPERANDS
    union { float8 all; float lanes[8]; } scales = {0};
    if (N % 8 == 0 || n + 8 <= N) scales.all = weights_scales_load8(b, 0, n);
    else ROLLED for (idx c = n; c < N; c++) scales.lanes[c - n] = weights_scales_load(b, 0, c);
    return convert_to(float8, sums) * src_scales_load(b, m, 0) * scales.all;
#else
    return sums;
#endif
}

// Sends sums through the epilogue, from vector `first` of each row on.
INLINE void store_sums(PARAMS, SumsRow* sums, int first, Tile tile) {
    ROLLED for (int row = 0; row < tile.rows; row++)
        ROLLED for (int column = 0; column < tile.columns; column += 8) {
            const idx b = tile.b, m = tile.m + row, n = tile.n + column;
            term8 sum = sums[row].eights[(first * LANES + column) >> 3];
#if EXACT_SUMS
            if (N % 8 == 0 || n + 8 <= N)
                dst_put8(b, m, n, sum);
            else
                ROLLED for (idx c = n; c < N; c++, sum = sum.s12345670)
                    dst_put(dst_offset(b, m, c), sum.s0);
#elif GATED
            column += 8;
            const float8 next = real_sums(ARGS, sums[row].eights[(first * LANES + column) >> 3], b, m, N % 16 && n + 8 >= N ? n : n + 8);
            store_gated_upto16(ARGS, real_sums(ARGS, sum, b, m, n), next, b, m, n);
#else
            store_result_upto8(ARGS, real_sums(ARGS, sum, b, m, n), b, m, n);
#endif
        }
}
