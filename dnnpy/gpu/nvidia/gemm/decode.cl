// A gemm for few tokens, bound by reading the weights once.
//
//                STRIPS x 32 columns         A work-group owns STRIPS strips, 8 x OCTETS tokens, and
//            +--------+--------+--------+    one of SPLITS parts of K. A team has a warp for each strip.
//    team 0  | warp 0 | warp 1 | warp 2 |    The TEAMS teams take turns along K, a step of UNITS x 32
//    team 1  | warp 3 | warp 4 | warp 5 | K  rows each (decode_step.h).
//    team 0  | warp 0 | warp 1 | warp 2 |
//            +--------+--------+--------+    The teams' sums meet in shared memory, and the parts' sums
//                                            in the last part's work-group, always in the same order.

#define STEPS CEIL_DIV(K, STEP)
#define COLUMNS (32 * STRIPS)

#include "gpu/nvidia/gemm/decode_step.h"
#include "gpu/nvidia/gemm/mailbox.h"
#if SHARES_TOKENS
#include "gpu/nvidia/gemm/decode_shared.h"
#else
#include "gpu/nvidia/gemm/decode_direct.h"
#endif

// At the end each thread of a team takes a column, and the teams take turns at the tokens.
#define RESULTS CEIL_DIV(TOKENS, TEAMS)
#define box(split, r) (boxes + ((split) * TOKENS + (r) * TEAMS) * COLUMNS)
#define has_result(r) ((r) * TEAMS < rows)

// The last part waits for the others. The launch is no larger than the device, so all of them run.
INLINE void add_other_splits(PARAMS, float totals[RESULTS], global uint* boxes, int rows) {
    uint words[RESULTS][SPLITS], least;
    do {
        least = 1;
        UNROLL for (int r = 0; r < RESULTS; r++)
            UNROLL for (int s = 0; s < SPLITS - 1; s++) words[r][s] = peek(box(s, r), has_result(r));
        UNROLL for (int r = 0; r < RESULTS; r++)
            UNROLL for (int s = 0; s < SPLITS - 1; s++) least = min(least, words[r][s]);
    } while (!least);
    UNROLL for (int r = 0; r < RESULTS; r++)
        UNROLL for (int s = 0; s < SPLITS - 1; s++)
            if (has_result(r)) totals[r] += collect(box(s, r), words[r][s]);
}

kernel __attribute__((reqd_work_group_size(TEAMS * COLUMNS, 1, 1))) void decode(PARAMS) {
    local union {
        float4 partial[TOKENS][COLUMNS / 4 + 1];
        uchar tokens[TEAM_BYTES];
    } own[TEAMS] __attribute__((aligned(128)));
    const int lane = get_local_id(0) % 32, team = get_local_id(0) / COLUMNS, member = get_local_id(0) % COLUMNS;
    const uint tile = get_group_id(0) / SPLITS, split = get_group_id(0) % SPLITS;
    const uint row = tile / CEIL_DIV(N, COLUMNS);
    const int b = BATCH == 1 ? 0 : row / CEIL_DIV(M, TOKENS);
    const int m0 = (row - b * CEIL_DIV(M, TOKENS)) * TOKENS, m = m0 + team;
    const int n = tile % CEIL_DIV(N, COLUMNS) * COLUMNS + member;
    const int strip = N % COLUMNS ? min(n - lane, (N - 1) / 32 * 32) : n - lane;
    const int rows = n < N ? min(TOKENS, M - m0) - team : 0;

    float sums[OCTETS][8] = {};
    const Share share = {b, m0, strip, STEPS * split / SPLITS + team, STEPS * (split + 1) / SPLITS};
    multiply_share(ARGS, sums, share, own[team].tokens);

    UNROLL for (int o = 0; o < OCTETS; o++)
        UNROLL for (int e = 0; e < 2; e++) {
            const float* sum = sums[o] + e;
            own[team].partial[8 * o + lane % 4 * 2 + e][member / 4] = (float4)(sum[0], sum[2], sum[4], sum[6]);
        }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (!has_result(0)) return;
    float totals[RESULTS] = {};
    UNROLL for (int r = 0; r < RESULTS; r++) {
        const int token = TOKENS % TEAMS ? min(team + r * TEAMS, TOKENS - 1) : team + r * TEAMS;
        UNROLL for (int t = 0; t < TEAMS; t++) totals[r] += ((local float*)own[t].partial[token])[member];
    }
#if SPLITS > 1
    global uint* boxes = split_k_ptr + tile * (SPLITS - 1) * TOKENS * COLUMNS + get_local_id(0);
    if (split < SPLITS - 1) {
        UNROLL for (int r = 0; r < RESULTS; r++)
            if (has_result(r)) post(box(split, r), totals[r]);
        return;
    }
    add_other_splits(ARGS, totals, boxes, rows);
#endif
    // All loads of post-op operands come before any store, so that they overlap.
    dst_t results[RESULTS];
    UNROLL for (int r = 0; r < RESULTS; r++) {
        const int token = has_result(r) ? m + r * TEAMS : m;
        results[r] = result(totals[r] * src_scales_load(b, token, 0), b, token, n);
    }
    UNROLL for (int r = 0; r < RESULTS; r++)
        if (has_result(r)) dst_put(dst_offset(b, m + r * TEAMS, n), results[r]);
}
