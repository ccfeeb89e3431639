// The scales and offsets (fragments_packed.h) of one stage, in shared memory: for each of its SCALE_GROUPS,
// TILE_N scales and then TILE_N offsets.

#include "_codegen/include/dequantize.h"

#define HAS_SCALES (SCALES_INSIDE || HAS_weights_zero_points || HAS_MINS)
#define SCALE_BYTES (HAS_SCALES * SCALE_GROUPS * TILE_N * 8)

#define ELEMENTS_OF(t, b, k, n) \
    (float8)(t(b, k, min(n + 0, N - 1)), t(b, k, min(n + 1, N - 1)), \
             t(b, k, min(n + 2, N - 1)), t(b, k, min(n + 3, N - 1)), \
             t(b, k, min(n + 4, N - 1)), t(b, k, min(n + 5, N - 1)), \
             t(b, k, min(n + 6, N - 1)), t(b, k, min(n + 7, N - 1)))
#define EIGHT_OF(t, b, k, n) (N % 8 ? ELEMENTS_OF(t, b, k, n) : t##8(b, k, min(n, N - 8)))

// The scale and the offset, in turn, of columns n .. n+7 at row k.
INLINE uint16 find_scales(PARAMS, int b, int k, int n) {
    k = min(k, K - 1);
    const float8 scale = SUPER_SCALES_SUMS ? EIGHT_OF(weights_scales_load, b, k, n)
                       : SCALES_INSIDE ? EIGHT_OF(weights_group_scale, b, k, n) : (float8)1;
    const float8 zero = EIGHT_OF(weights_zero_points_load, b, k, n), minimum = EIGHT_OF(weights_group_min, b, k, n);
#define WORDS(i) column_words(scale.s##i, zero.s##i, minimum.s##i, i % 4)
    return (uint16)(WORDS(0), WORDS(1), WORDS(2), WORDS(3), WORDS(4), WORDS(5), WORDS(6), WORDS(7));
}

INLINE void store_scales(local uchar* scales, int group, int column, uint16 words) {
    local uint4* to = (local uint4*)scales + (group * 2 * TILE_N + column) / 4;
    to[0] = words.even.lo;
    to[1] = words.even.hi;
    to[TILE_N / 4] = words.odd.lo;
    to[TILE_N / 4 + 1] = words.odd.hi;
}

// As `dequantize` takes them.
INLINE uint8 load_scales(local const uchar* scales, int group, int warp) {
#if !HAS_SCALES
    return (uint8)((uint4)0, zero_bias(0, 0), zero_bias(0, 1), zero_bias(0, 2), zero_bias(0, 3));
#endif
    const int at = group * TILE_N / ROWS + warp * 8 + get_local_id(0) % 32 / 4;
#if ROWS == 2
    local const uint4* from = (local const uint4*)scales + at;
    return (uint8)(from[0], from[TILE_N / 4]);
#else
    local const uint2* from = (local const uint2*)scales + at;
    return (uint8)(from[0], (uint2)0, from[TILE_N / 2], (uint2)0);
#endif
}
