// The epilogue of decode.cl: from the warps' sums to dst.

#include "gpu/nvidia/gemm/split_k.h"

// A slice's shared memory: for the main loop's tokens, and then for its sums.
typedef union {
    float4 partial[TOKENS][COLUMNS / 4 + 1];
    uchar tokens[SLICE_BYTES];
} SliceMemory;

// At the end each thread of a slice takes a column, and the slices take turns at the tokens.
#define RESULTS CEIL_DIV(TOKENS, SLICES)
#define partial_at(split, r) (partials + ((split) * TOKENS + (r) * SLICES) * COLUMNS)
#define has_result(r) ((r) * SLICES < rows)

// The last split waits for the others, which started before it.
INLINE void add_other_splits(PARAMS, float totals[RESULTS], global uint* partials, int rows) {
    uint words[RESULTS][SPLITS], least;
    do {
        least = 1;
        UNROLL for (int r = 0; r < RESULTS; r++)
            UNROLL for (int s = 0; s < SPLITS - 1; s++) words[r][s] = peek_partial(partial_at(s, r), has_result(r));
        UNROLL for (int r = 0; r < RESULTS; r++)
            UNROLL for (int s = 0; s < SPLITS - 1; s++) least = min(least, words[r][s]);
    } while (!least);
    UNROLL for (int r = 0; r < RESULTS; r++)
        UNROLL for (int s = 0; s < SPLITS - 1; s++)
            if (has_result(r)) totals[r] += take_partial(partial_at(s, r), words[r][s]);
}

#ifdef GLU
// The sum of the other column of a pair. The warp's first `columns` lanes are here, and the rest have left.
INLINE float from_neighbour(float sum, int columns) {
    const uint lanes = N % 32 == 0 || columns >= 32 ? ~0u : (1u << columns) - 1;
    uint word = as_uint(sum);
    __asm__ volatile("shfl.sync.bfly.b32 %0, %0, 1, 31, %1;" : "+r"(word) : "r"(lanes));
    return as_float(word);
}
#define dst_column(n) ((uint)(n) / 2)
#else
#define dst_column(n) n
#endif

#define outer_scale(b, token) (SCALES_SRC ? src_scales_load(b, token, 0) : 1.0f)

INLINE void finish_tile(PARAMS, const float sums[FRAGMENTS][8], local SliceMemory* shared, Work work) {
    const int lane = get_local_id(0) % 32, slice = work.slice, column = work.member;
    const int b = work.b, m = work.m + slice, n = work.column;
    const int rows = work.rows;
    UNROLL for (int o = 0; o < FRAGMENTS; o++)
        UNROLL for (int e = 0; e < 2; e++) {
            const float* sum = sums[o] + e;
            shared[slice].partial[8 * o + lane % 4 * 2 + e][column / 4] = (float4)(sum[0], sum[2], sum[4], sum[6]);
        }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (!has_result(0)) return;
    float totals[RESULTS] = {};
    UNROLL for (int r = 0; r < RESULTS; r++) {
        const int token = TOKENS % SLICES ? min(slice + r * SLICES, TOKENS - 1) : slice + r * SLICES;
        UNROLL for (int t = 0; t < SLICES; t++) totals[r] += ((local float*)shared[t].partial[token])[column];
    }
#if SPLITS > 1
    global uint* partials = split_k_ptr + work.tile * (SPLITS - 1) * TOKENS * COLUMNS + get_local_id(0);
    if (work.split < SPLITS - 1) {
        UNROLL for (int r = 0; r < RESULTS; r++)
            if (has_result(r)) publish_partial(partial_at(work.split, r), totals[r]);
        return;
    }
    add_other_splits(ARGS, totals, partials, rows);
#endif
#ifdef GLU
    float ups[RESULTS];
    UNROLL for (int r = 0; r < RESULTS; r++) ups[r] = from_neighbour(totals[r], N - (n - lane));
    if (lane % 2) return;
#endif
    // All loads of post-op operands come before any store, so that they overlap.
    dst_t results[RESULTS];
    UNROLL for (int r = 0; r < RESULTS; r++) {
        const int token = has_result(r) ? m + r * SLICES : m;
#ifdef GLU
        const float scale = outer_scale(b, token);
        results[r] = gated_result(ARGS, totals[r] * scale, ups[r] * scale, b, token, n);
#else
        results[r] = result(totals[r] * outer_scale(b, token), b, token, n);
#endif
    }
    UNROLL for (int r = 0; r < RESULTS; r++)
        if (has_result(r)) dst_put(dst_offset(b, m + r * SLICES, dst_column(n)), results[r]);
}
