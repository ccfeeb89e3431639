// Dynamic quantization in one launch. LANES work-items share a group of GROUP columns: they find
// its range, and then read it again, from the cache, to store it.
//
// VECTORS   whether groups start on multiples of 8 columns, and so are read 8 at a time
// GROUPS    for each work-group: SIDE_BY_SIDE, or on a CPU one after another

#include "_codegen/include/dequantize.h"
#include "gpu/generic/reorder/dynamic.h"

#define GROUPS_IN_ROW CEIL_DIV(N, GROUP)
#define COUNT ((ulong)BATCH * M * GROUPS_IN_ROW)
#define QUANTIZED(T, x) \
    ((x) * inverse > LARGEST ? (T)LARGEST : (x) * inverse < -LARGEST ? (T)-LARGEST : (x) * inverse)

INLINE void quantize_group(PARAMS, ulong index, idx lane, local real* ranges) {
    // Spare lanes repeat the last group, to reach every barrier.
    const ulong nearest = min(index, COUNT - 1), row = nearest / GROUPS_IN_ROW;
    const idx b = row / M, m = row % M, first = nearest % GROUPS_IN_ROW * GROUP;
    const idx end = first + min((idx)GROUP, (idx)N - first);
    const idx tail = VECTORS ? end - (end - first) % 8 : first;

    real8 lows = 0, highs = 0;
    for (idx n = first + 8 * lane; n < tail; n += 8 * LANES) {
        const real8 x = src_value8(b, m, n);
        lows = x < lows ? x : lows, highs = x > highs ? x : highs;
    }
    lows.lo = min(lows.lo, lows.hi), highs.lo = max(highs.lo, highs.hi);
    real low = min(min(lows.s0, lows.s1), min(lows.s2, lows.s3));
    real high = max(max(highs.s0, highs.s1), max(highs.s2, highs.s3));
    for (idx n = tail + lane; n < end; n += LANES) {
        const real x = src_value(b, m, n);
        low = fmin(low, x), high = fmax(high, x);
    }
#if LANES > 1
    local real *all_lows = ranges, *all_highs = ranges + LANES;
    all_lows[lane] = low, all_highs[lane] = high;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int step = LANES / 2; step > 0; step /= 2) {
        if (lane < step) {
            all_lows[lane] = min(all_lows[lane], all_lows[lane + step]);
            all_highs[lane] = max(all_highs[lane], all_highs[lane + step]);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    low = all_lows[0], high = all_highs[0];
    if (index != nearest) return;
#endif

    const float scale = dynamic_scale(low, high);
    const real inverse = (real)1 / scale, zero = dynamic_zero_point(low, scale);
    if (lane == 0) dst_scales_put(dst_scales_offset(b, m, first), scale);
#if ASYMMETRIC
    if (lane == 0) dst_zero_points_put(dst_zero_points_offset(b, m, first), (uchar)zero);
#else
#define zero -0.0f  // Adding it keeps the sign of a zero.
#endif
    for (idx n = first + 8 * lane; n < tail; n += 8 * LANES) {
        const real8 x = src_value8(b, m, n), held = QUANTIZED(real8, x);
        dst_put8(b, m, n, dst_encode8(held + zero));
    }
    for (idx n = tail + lane; n < end; n += LANES) {
        const real x = src_value(b, m, n), held = QUANTIZED(real, x);
        dst_put(dst_offset(b, m, n), dst_encode(held + zero));
    }
}

#if SIDE_BY_SIDE
kernel __attribute__((reqd_work_group_size(LANES * GROUPS, 1, 1))) void quantize(PARAMS) {
    local real ranges[GROUPS][2 * LANES];
    const uint own = get_local_id(0) / LANES;
    const ulong index = (ulong)get_group_id(0) * GROUPS + own;
    if (LANES > 1 || index < COUNT) quantize_group(ARGS, index, get_local_id(0) % LANES, ranges[own]);
}
#else
kernel __attribute__((reqd_work_group_size(1, 1, 1))) void quantize(PARAMS) {
    const ulong first = get_global_id(0) * (ulong)GROUPS, end = min(first + GROUPS, COUNT);
    for (ulong index = first; index < end; index++) quantize_group(ARGS, index, 0, 0);
}
#endif
