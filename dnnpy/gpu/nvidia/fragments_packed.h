// A warp's sums when packed weights are the A operand: one strip by TILE_M tokens, as two rows of
// 16x8 fragments. Also the dequantization that feeds them.
//
// PIECE units share a scale and a zero point, which wait in shared memory as two words a column:
// the factor, and the term. With SCALES_IN_PAIRS these are pairs; otherwise they are floats, and
// the weight is rounded to 16 bits only after both were applied.

#include "gpu/nvidia/packed.h"

#define CHUNK_M 32
#define CHUNK_N 32
#define CHUNKS (TILE_M / 32)
#define CHUNK_STEP_M 32
#define CHUNK_STEP_N 0

#define UNITS (TILE_K / 32)
#define PIECES (UNITS / PIECE)
#define SCALES_INSIDE (HAS_weights_scales && !SCALES_WEIGHTS)
#define HAS_FACTORS (SCALES_INSIDE || HAS_weights_zero_points)
#define FACTOR_BYTES (HAS_FACTORS * PIECES * TILE_N * 8)
#define STRIP_BYTES (UNITS * BLOCKS * 512)

INLINE int chunk_offset(int row, int column) { return row * 128 + (column * 4 ^ row % 8 * 16); }

INLINE void stage_chunk(local uchar* staging, const float* sums, int chunk) {
    const int g = get_local_id(0) % 32 / 4, t = get_local_id(0) % 4;
    UNROLL for (int i = 0; i < 8; i++) {
        const float *upper = sums + chunk * 16 + i / 2 * 4 + i % 2, *lower = upper + TILE_M / 2;
        *(local float4*)(staging + chunk_offset(i / 2 * 8 + 2 * t + i % 2, 4 * g)) =
            (float4)(upper[0], upper[2], lower[0], lower[2]);
    }
}

#define ELEMENTS_OF(t, b, k, n)                                                          \
    (float8)(t##_load(b, k, min(n + 0, N - 1)), t##_load(b, k, min(n + 1, N - 1)),       \
             t##_load(b, k, min(n + 2, N - 1)), t##_load(b, k, min(n + 3, N - 1)),       \
             t##_load(b, k, min(n + 4, N - 1)), t##_load(b, k, min(n + 5, N - 1)),       \
             t##_load(b, k, min(n + 6, N - 1)), t##_load(b, k, min(n + 7, N - 1)))
#define EIGHT_OF(t, b, k, n) (N % 8 ? ELEMENTS_OF(t, b, k, n) : t##_load8(b, k, min(n, N - 8)))

// The factors and then the terms of columns n .. n+7, at row k.
INLINE uint16 find_factors(PARAMS, int b, int k, int n) {
    k = min(k, K - 1);
    const float8 scale = SCALES_INSIDE ? EIGHT_OF(weights_scales, b, k, n) : (float8)1;
    const float8 zero = EIGHT_OF(weights_zero_points, b, k, n);
#if SCALES_IN_PAIRS
#define FACTOR(i) make_pair(scale.s##i, scale.s##i)
#define TERM(i) zero_bias(zero.s##i, i % 4)
    return (uint16)(FACTOR(0), FACTOR(1), FACTOR(2), FACTOR(3), FACTOR(4), FACTOR(5), FACTOR(6), FACTOR(7),
                    TERM(0), TERM(1), TERM(2), TERM(3), TERM(4), TERM(5), TERM(6), TERM(7));
#else
    return (uint16)(as_uint8(scale), as_uint8(-zero * scale));
#endif
}

INLINE void store_factors(local uchar* factors, int piece, int column, uint16 words) {
    local uint4* to = (local uint4*)factors + (piece * 2 * TILE_N + column) / 4;
    to[0] = words.s0123;
    to[1] = words.s4567;
    to[TILE_N / 4] = words.s89ab;
    to[TILE_N / 4 + 1] = words.scdef;
}

// The factors and then the terms of this lane's four columns.
INLINE uint8 load_factors(local const uchar* factors, int piece, int strip) {
    if (!HAS_FACTORS)
        return (uint8)((uint4)0, zero_bias(0, 0), zero_bias(0, 1), zero_bias(0, 2), zero_bias(0, 3));
    local const uint4* from =
        (local const uint4*)factors + piece * TILE_N / 2 + strip * 8 + get_local_id(0) % 32 / 4;
    return (uint8)(from[0], from[TILE_N / 4]);
}

// This lane's four words from each block of a unit, in a swizzled tile of strips.
INLINE uint8 load_unit(uint tile, int strip, int unit) {
    const uint lane = get_local_id(0) % 32, cell = lane % 8 * 64 + lane / 8 * 16;
    const uint start = strip * STRIP_BYTES + unit * BLOCKS * 512;
    const uint4 first = load_matrices(tile + swizzled(start + cell));
    return (uint8)(first, BLOCKS == 1 ? first : load_matrices(tile + swizzled(start + 512 + cell)));
}

INLINE uint dequantize_pair(uint first, uint last, int r, uint factor, uint term) {
#if SCALES_IN_PAIRS
    const uint pair = unpack(first, last, r, term);
    return SCALES_INSIDE ? pair_mul(pair, factor) : pair;
#else
    const float2 two = split_pair(unpack(first, last, r, zero_bias(0, r))) * as_float(factor) + as_float(term);
    return make_pair(two.x, two.y);
#endif
}

// The A operand for row `tile` of fragments, over half `step` of a unit.
INLINE uint4 dequantize(uint8 words, uint8 factors, int tile, int step) {
    const uint2 first = step ? words.s23 : words.s01, last = step ? words.s67 : words.s45;
    const uint2 factor = tile ? factors.s23 : factors.s01, term = tile ? factors.s67 : factors.s45;
    return (uint4)(dequantize_pair(first.x, last.x, 2 * tile, factor.x, term.x),
                   dequantize_pair(first.x, last.x, 2 * tile + 1, factor.y, term.y),
                   dequantize_pair(first.y, last.y, 2 * tile, factor.x, term.x),
                   dequantize_pair(first.y, last.y, 2 * tile + 1, factor.y, term.y));
}
