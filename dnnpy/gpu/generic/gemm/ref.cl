// The reference gemm: one work-item for each element of dst.
//
// K is cut into groups of K_GROUP, over which no scale or zero point changes. Each group is summed
// on its own, exactly if the operands are integers, and then scaled.

#include "_codegen/include/dequantize.h"
#include "_codegen/include/row_tiles.h"

#if SUMS_INTEGERS
typedef long sum_t;
#define LOAD(tensor, b, i, j) ((sum_t)tensor##_load_int(b, i, j))
#else
typedef real sum_t;
#define LOAD(tensor, b, i, j) tensor##_load(b, i, j)
#endif

kernel void gemm_ref(PARAMS) {
    const long item = get_global_id(0);
    if (item >= (long)BATCH * M * N) return;
    const idx n = item % N, m = item / N % M;
#if HAS_offsets && !RAGGED_K
    const idx b = group_of_row(ARGS, m);
    if (item >= (long)M * N || b == BATCH) return;
#else
    const idx b = item / N / M;
#endif

    real sum = 0;
    long exact_sum = 0;
    for (idx start = k_start(b), length; start < k_end(b); start += length) {
        length = min((idx)K_GROUP, (idx)k_end(b) - start);
        const sum_t src_zero = LOAD(src_zero_points, b, m, start);
        sum_t weights_zero = LOAD(weights_zero_points, b, start, n), k_group = 0;
#if HAS_src_reductions
        k_group = (length * src_zero - LOAD(src_reductions, b, m, start)) * weights_zero;
        weights_zero = 0;
#endif
        for (idx k = start; k < start + length; k++)
            k_group += (LOAD(src, b, m, k) - src_zero) * (LOAD(weights, b, k, n) - weights_zero);
#if EXACT_SUMS
        exact_sum += k_group;
#else
        sum += (real)k_group * src_scales_load(b, m, start) * weights_group_scale(b, start, n);
#endif
#if HAS_weights_mins
        for (idx k = start; k < start + length; k++)
            sum += src_value(b, m, k) * weights_group_min(b, k, n);
#endif
    }
#if EXACT_SUMS
    dst_put(dst_offset(b, m, n), (int)clamp(exact_sum, (long)INT_MIN, (long)INT_MAX));
#else
    store_result(sum, b, m, n);
#endif
}
