// A warp's sums when packed weights are the A operand: WARP_N columns by TILE_M tokens, as ROWS
// rows of 16x8 fragments. Also the dequantization that feeds them.
//
// WARP_N is a strip, of which lane group g has columns 4g .. 4g+3, or half a strip, of which it has
// 2g and 2g + 1. The narrow form leaves registers for twice the tokens, and so dequantizes less.
//
// GROUP_K rows share their parameters, which become two words a column: the scale and the
// offset. With SCALES_IN_PAIRS these are pairs; otherwise they are floats, and the weight is rounded
// to 16 bits only after both were applied. With BYTE_TOKENS, see packed_bytes.h.

#include "gpu/nvidia/gemm/packed.h"

#define ROWS (WARP_N / 16)
#define WARPS_ACROSS (64 / WARP_N)
#define CHUNK_M (16 * WARPS_ACROSS)
#define SHARERS (WARPS_ACROSS * ADDENDS)
#define RUNS CEIL_DIV(TILE_M, 4 * SHARERS)
#define CHUNK_STEP_M CHUNK_M
#define CHUNK_STEP_N 0

#define UNITS (TILE_K / 32)
#define GROUP_K (TILE_K / SCALE_GROUPS)
#define SCALES_INSIDE (HAS_weights_scales && !SCALES_WEIGHTS)
#ifdef HAS_weights_mins
#define HAS_MINS 1
#else
#define HAS_MINS 0
#endif
#define STRIP_BYTES (UNITS * BLOCKS * 512)

#define STAGED_ROWS_APART 2

INLINE void stage_chunk(local uchar* staging, const float* sums, int chunk, uint warp, int lane, bool rounds) {
    const int addend = warp % SHARERS / WARPS_ACROSS, left = warp % WARPS_ACROSS * WARP_N;
    const int own = opaque(staged_offset(addend * CHUNK_M + lane % 4 * 2, left + lane / 4 * 2 * ROWS, rounds));
    UNROLL for (int i = 0; i < CHUNK_M / 4; i++) {
        if (chunk * CHUNK_M + i / 2 * 8 >= TILE_M) continue;
        const float* upper = sums + chunk * CHUNK_M / 2 + i / 2 * 4 + i % 2;
        local uchar* to = staging + moved(own, staged_offset(i / 2 * 8 + i % 2, 0, rounds));
#if ROWS == 2
        stage_four(to, (float4)(upper[0], upper[2], upper[TILE_M / 2], upper[TILE_M / 2 + 2]), rounds);
#else
        stage_two(to, upper[0], upper[2], rounds);
#endif
    }
}

#if BYTE_TOKENS
INLINE uint2 column_words(float scale, float zero, float minimum, int r) {
    return (uint2)(as_uint(byte_scale(scale)), byte_bias(zero));
}

// This lane's k are 4t .. 4t+3 of each half of a unit.
INLINE uint8 load_unit(uint tile, int warp, int unit) {
    const uint lane = get_local_id(0) % 32, quad = ROWS == 2 ? lane / 4 : warp % 2 * 4 + lane / 8;
    const uint own = opaque(swizzled(warp * WARP_N / 32 * STRIP_BYTES + quad * 64 + lane % 4 * 8));
#define TWO_WORDS(at) *(local const uint2*)(size_t)(tile + moved(own, swizzled(unit * 512 + at)))
    return (uint8)(TWO_WORDS(0), TWO_WORDS(32), (uint4)0);
}

INLINE uint4 dequantize(uint8 words, uint8 scales, int row, int unused) {
    return byte_fragment(words.lo, ROWS == 2 ? row : get_local_id(0) / 4 % 2, row ? scales.s67 : scales.s45);
}

// Scales products `from` .. `to` of the group that starts at k, and adds them to the sums.
INLINE void add_group(PARAMS, float* sums, const int* products, uint4 scales, Work work, int k, int from, int to) {
    const float4 columns = as_float4(scales);
    const int first = work.m + get_local_id(0) % 4 * 2;
    UNROLL for (int i = 0; i < ROWS * TILE_M / 2; i++) {
        if (i < from || i >= to) continue;
        const float2 pair = i < TILE_M / 2 ? columns.lo : columns.hi;
        const float token = token_scale(work.b, first + i % (TILE_M / 2) / 4 * 8 + i % 2, k);
        sums[i] += products[i] * token * (i / 2 % 2 ? pair.y : pair.x);
    }
}
#else
// The scale and the offset of a column whose number is r modulo 4.
INLINE uint2 column_words(float scale, float zero, float minimum, int r) {
    if (!SCALES_INSIDE) scale = 1;
    if (SCALES_IN_PAIRS) return (uint2)(make_pair(scale, scale), zero_bias(zero, r));
    return as_uint2((float2)(scale, HAS_MINS ? minimum - zero * scale : -zero * scale));
}

// This lane's four words from each block of a unit, in a swizzled tile of strips.
INLINE uint8 load_unit(uint tile, int warp, int unit) {
    const uint lane = get_local_id(0) % 32;
    const uint start = warp * WARP_N / 32 * STRIP_BYTES + unit * BLOCKS * 512 + lane / 8 * 16;
#if ROWS == 2
    const uint cell = start + lane % 8 * 64;
    const uint4 first = load_matrices(tile + swizzled(cell));
    return (uint8)(first, BLOCKS == 1 ? first : load_matrices(tile + swizzled(cell + 512)));
#else
    // Two lane groups share a cell's columns: the odd one takes the upper nibbles, or the second block.
    const uint cell = start + (warp % 2 * 4 + lane % 8 / 2) * 64 + lane % BLOCKS * 512;
    const uint4 words = load_matrices(tile + swizzled(cell)) >> (BLOCKS == 1 ? lane / 4 % 2 * 8 : 0);
    return (uint8)(words, words);
#endif
}

INLINE uint dequantize_pair(uint first, uint last, int r, uint scale, uint offset) {
#if SCALES_IN_PAIRS
    const uint pair = unpack(first, last, r, offset);
    return SCALES_INSIDE ? pair_mul(pair, scale) : pair;
#else
    const float2 two = unpack_floats(first, last, r) * as_float(scale) + as_float(offset);
    return make_pair(two.x, two.y);
#endif
}

// The A operand for one `row` of fragments, over half `step` of a unit. `scales` holds the scales
// and then the offsets of this lane's columns.
INLINE uint4 dequantize(uint8 words, uint8 scales, int row, int step) {
    const uint2 first = step ? words.s23 : words.s01, last = step ? words.s67 : words.s45;
    const uint2 scale = row ? scales.s23 : scales.s01, offset = row ? scales.s67 : scales.s45;
    return (uint4)(dequantize_pair(first.x, last.x, 2 * row, scale.x, offset.x),
                   dequantize_pair(first.x, last.x, 2 * row + 1, scale.y, offset.y),
                   dequantize_pair(first.y, last.y, 2 * row, scale.x, offset.x),
                   dequantize_pair(first.y, last.y, 2 * row + 1, scale.y, offset.y));
}
#endif
