// What the tiled gemm, the gemv and the dot share: the types of sums, reads at a tensor's edge,
// and the way from a finished sum to dst. See gemm_sums.py for the operands' macros.
//
// Products are added as `sum_t` over a run of K in which no parameter changes. Such runs are added
// as `total_t`, which stays an integer unless a scale varies along K. Scales that do not are
// applied once, at the end.
//
//   K_GROUP        the longest runs of K over which no parameter changes
//   SPLITS_K       whether work-groups share K. Each then leaves its totals in the scratchpad,
//                  and `add_splits` adds them in a fixed order.
//   SPLIT_LENGTH   each one's share of K
//   UNROLLS        whether the loops marked UNROLLED are
//   THREAD_WIDTH   an attribute that limits the work-items in a hardware thread, or nothing

#include "_codegen/include/row_tiles.h"

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
typedef SUM_TYPE sum_t;
typedef JOIN(SUM_TYPE, 4) sum4;
typedef JOIN(SUM_TYPE, 8) sum8;
typedef TOTAL_TYPE total_t;
typedef JOIN(TOTAL_TYPE, 8) total8;
#define convert_sum8 JOIN(convert_, JOIN(SUM_TYPE, 8))
#define convert_total8 JOIN(convert_, JOIN(TOTAL_TYPE, 8))

#if UNROLLS
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED _Pragma("unroll 1")
#endif

// As X_get8, for any j: lanes from `end` on repeat the last element.
#define GET_BEFORE(X, b, i, j, end) X##_get(X##_offset(b, i, min((idx)(j), (idx)(end) - 1)))
#define GATHER8(X, b, i, j, end)                                                   \
    (X##_t8)(GET_BEFORE(X, b, i, j, end), GET_BEFORE(X, b, i, (j) + 1, end),       \
             GET_BEFORE(X, b, i, (j) + 2, end), GET_BEFORE(X, b, i, (j) + 3, end), \
             GET_BEFORE(X, b, i, (j) + 4, end), GET_BEFORE(X, b, i, (j) + 5, end), \
             GET_BEFORE(X, b, i, (j) + 6, end), GET_BEFORE(X, b, i, (j) + 7, end))
#define GET8_OR_GATHER(X, is_whole, b, i, j, end) \
    ((is_whole) ? X##_get8(b, i, j) : GATHER8(X, b, i, j, end))
#define NUMBER(X, b, i, j) X##_number(X##_get(X##_offset(b, i, j)))

#if HAS_src_reductions
// The weights' zero point, which the products then leave out, over the group that begins at k.
INLINE sum_t zero_point_term(PARAMS, idx b, idx m, idx n, idx k) {
    const sum_t length = min((idx)K_GROUP, (idx)K - k);
    return (length * src_zero_points_load_int(b, m, k) - src_reductions_load_int(b, m, k)) *
           weights_zero_points_load_int(b, k, n);
}
#endif

#define late_src_scale(b, m) (SRC_SCALE_IS_LATE ? src_scales_load(b, m, 0) : (real)1)

INLINE void finish(PARAMS, total_t total, idx b, idx m, idx n) {
#if EXACT_SUMS
    dst_put(dst_offset(b, m, n), (int)clamp(total, (long)INT_MIN, (long)INT_MAX));
#else
    real x = (real)total * late_src_scale(b, m);
    if (WEIGHTS_SCALE_IS_LATE) x *= weights_scales_load(b, 0, n);
    store_result(x, b, m, n);
#endif
}

#if SPLITS_K
#define SPLITS CEIL_DIV((uidx)K, (uidx)SPLIT_LENGTH)
#define OUTPUTS ((long)BATCH * M * N)
#define split_total(split, output) ((global total_t*)totals_ptr)[(split) * OUTPUTS + (output)]

// ADDERS work-items share each element of dst; a work-group takes ADDED elements.
kernel __attribute__((reqd_work_group_size(ADDED * ADDERS, 1, 1))) void add_splits(PARAMS) {
    local total_t shares[ADDERS][ADDED];
    const uint place = get_local_id(0) % ADDED, adder = get_local_id(0) / ADDED;
    const long output = (long)get_group_id(0) * ADDED + place;
    total_t total = 0;
    if (output < OUTPUTS)
        for (uidx split = adder; split < SPLITS; split += ADDERS) total += split_total(split, output);
    shares[adder][place] = total;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (adder == 0 && output < OUTPUTS) {
        for (int other = 1; other < ADDERS; other++) total += shares[other][place];
        finish(ARGS, total, output / N / M, output / N % M, output % N);
    }
}
#else
#define SPLITS 1
#endif

INLINE void deliver(PARAMS, total_t total, uint split, idx b, idx m, idx n) {
#if SPLITS_K
    split_total(split, ((long)b * M + m) * N + n) = total;
#else
    finish(ARGS, total, b, m, n);
#endif
}

// Columns n..n+7, or those of them that exist, for n a multiple of 8 below N.
INLINE void deliver8(PARAMS, total8 total, uint split, idx b, idx m, idx n) {
    if (N % 8 != 0 && n + 8 > N) {
#pragma unroll 1
        for (; n < N; n++, total = total.s12345670) deliver(ARGS, total.s0, split, b, m, n);
        return;
    }
#if SPLITS_K
    global total_t* place = &split_total(split, ((long)b * M + m) * N + n);
    if (IS_GPU && N % 8 == 0) {
        typedef total8 aligned8 __attribute__((aligned(16)));
        *(global aligned8*)place = total;
    } else {
        vstore8(total, 0, place);
    }
#elif EXACT_SUMS
    dst_put8(b, m, n, convert_int8(clamp(total, (long8)INT_MIN, (long8)INT_MAX)));
#else
    real8 x = convert_real8(total) * late_src_scale(b, m);
    if (WEIGHTS_SCALE_IS_LATE) x *= weights_scales_load8(b, 0, n);
    store_result8(x, b, m, n);
#endif
}
