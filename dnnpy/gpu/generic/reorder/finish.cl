// The small launches that follow a main kernel.

#ifdef PADDING_OFFSET
// Zeroes the ITEMS padding elements beyond the end of one axis. As in reorder_ref, a 4-bit dst
// takes one launch for each half of a byte.
kernel void zero_padding(PARAMS) {
    const long item = get_global_id(0);
    if (item >= ITEMS) return;
    const long offset = PADDING_OFFSET;
    if (dst_bits == 4 && ((dst_first + offset) & 1) != NIBBLE) return;
    dst_put(offset, 0);
}
#else
#include "gpu/generic/reorder/dynamic.h"

// One work-item finds the scale of one GROUP_M x GROUP_N group of src. LARGEST is the largest
// value of the quantized type, and LARGEST_EXPONENT its power of two.
kernel void dynamic_scales(PARAMS) {
    const long item = get_global_id(0);
    const idx rows = CEIL_DIV(M, GROUP_M), columns = CEIL_DIV(N, GROUP_N);
    if (item >= (long)BATCH * rows * columns) return;
    const idx n0 = item % columns * GROUP_N, m0 = item / columns % rows * GROUP_M;
    const idx b = item / columns / rows;

    real low = 0, high = 0;
    for (idx m = m0; m < M && m - m0 < GROUP_M; m++)
        for (idx n = n0; n < N && n - n0 < GROUP_N; n++)
            low = fmin(low, src_load(b, m, n)), high = fmax(high, src_load(b, m, n));
    const float magnitude = fabs((float)fmax(high, -low));
#if dst_type == TYPE_f32
    const float scale = dynamic_scale(low, high);
#if ASYMMETRIC
    zero_points_put(zero_points_offset(b, m0, n0), (uchar)dynamic_zero_point(low, scale));
#endif
#elif dst_type == TYPE_e8m0
    const uchar scale = max((int)(as_uint(magnitude) >> 23) - LARGEST_EXPONENT, 0);
#else
    const uchar scale = dst_encode(clamp(magnitude / (float)LARGEST, 0.125f, 448.0f));
#endif
    dst_put(dst_offset(b, m0, n0), scale);
}
#endif
