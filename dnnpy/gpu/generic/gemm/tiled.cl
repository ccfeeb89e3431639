// A gemm through local memory. A work-group computes TILE_M x TILE_N of dst, and each of its
// work-items ITEM_M x 8, in registers.
//
//                        TILE_N
//                      +---------+
//                DEPTH |   rhs   |      Both operands are staged as [k][m or n], converted and
//          DEPTH       +---------+      dequantized. There are two stages of each: while one is
//         +-----+      +--+------+      multiplied, the next is on its way from global memory.
//  TILE_M | lhs |      +--+      |
//         |     |      | ITEM_M x 8
//         +-----+      +---------+
//
//   X_ALONG_K   whether operand X is read in runs of 8 along K, or across
//   X_IS_EVEN   whether each such run lies wholly inside it or wholly outside
//   IN_K_GROUPS integer sums restart where a parameter changes, and no stage crosses that place
//   EVEN_DEPTH  whether all stages are full

#include "gpu/generic/gemm/gemm_sums.h"

#define lhs_TILE TILE_M
#define rhs_TILE TILE_N
#define lhs_EXTENT M
#define rhs_EXTENT N
#define LANES_N (TILE_N / 8)

// Places in a stage. A work-item's two sets of four columns lie apart, so that neighbours read
// side by side. The gaps spread over the banks what neighbours write.
#define K_GAP(k) ((k) / 8 * (256 / DEPTH))
#define lhs_place(k, m) ((k) * TILE_M + K_GAP(k) + (m))
#define rhs_place(k, n) \
    ((k) * (TILE_N + 8) + K_GAP(k) + (n) / 8 * 4 + (n) / 4 % 2 * (TILE_N / 2 + 8) + (n) % 4)
#define STAGE_SIZE(X) X##_place(DEPTH, 0)
#define four_at(stage, place) (*(local sum4*)((stage) + (place)))

#define STAGE_RUNS(X) (X##_TILE * DEPTH / 8)
#define TURNS(X) CEIL_DIV(STAGE_RUNS(X), THREADS)
#define RUNS_IN_LINE(X) ((X##_ALONG_K ? DEPTH : X##_TILE) / 8)

// Loops over a work-item's runs of the stage that begins at `first` (m or n) and k. A run is at
// (line, along) in the stage, and at (i, j) in the operand. Beyond the edge it repeats the edge.
#define FOR_EACH_RUN(X, body)                                                               \
    UNROLLED for (int turn = 0; turn < TURNS(X); turn++) {                                  \
        const uint run = (uint)get_local_id(0) + turn * THREADS;                            \
        if (STAGE_RUNS(X) % THREADS != 0 && run >= STAGE_RUNS(X)) continue;                 \
        const uint line = run / RUNS_IN_LINE(X), along = run % RUNS_IN_LINE(X) * 8;         \
        const idx i_end = X##_ALONG_K ? X##_EXTENT : end, j_end = X##_ALONG_K ? end : X##_EXTENT; \
        const idx i = min((X##_ALONG_K ? first : k) + (idx)line, i_end - 1);                \
        idx j = (X##_ALONG_K ? k : first) + along;                                          \
        if (X##_IS_EVEN) j = min(j, j_end - 8);                                             \
        const bool is_whole = X##_IS_EVEN || (j % 8 == 0 && j + 8 <= j_end);                \
        body                                                                                \
    }
#define RUN_OF(X) GET8_OR_GATHER(X, is_whole, b, i, j, j_end)
#define NUMBERS_OF(X) convert_sum8(X##_number8(RUN_OF(X)))

#define DEFINE_STAGING(X)                                                                   \
    INLINE void X##_fetch(PARAMS, X##_t8* runs, idx b, idx first, idx k, idx end) {         \
        FOR_EACH_RUN(X, runs[turn] = RUN_OF(X);)                                            \
    }                                                                                       \
    INLINE void X##_stage(PARAMS, local sum_t* stage, const X##_t8* runs, idx b, idx first, \
                          idx k, idx end) {                                                 \
        FOR_EACH_RUN(X, {                                                                   \
            sum8 x = convert_sum8(X##_number8(runs[turn]));                                 \
            x -= NUMBERS_OF(X##_zero_points);                                               \
            if (!SUMS_INTEGERS) x *= NUMBERS_OF(X##_super_scales) * NUMBERS_OF(X##_scales); \
            if (HAS_##X##_mins) x += NUMBERS_OF(X##_super_mins) * NUMBERS_OF(X##_mins);     \
            if (X##_ALONG_K) {                                                              \
                sum_t lanes[8];                                                             \
                vstore8(x, 0, lanes);                                                       \
                UNROLLED for (uint d = 0; d < 8; d++)                                       \
                    stage[X##_place(along, line) + X##_place(d, 0)] =                       \
                        EVEN_DEPTH || k + along + d < end ? lanes[d] : 0;                   \
            } else {                                                                        \
                if (!EVEN_DEPTH && k + line >= end) x = 0;                                  \
                four_at(stage, X##_place(line, along)) = x.lo;                              \
                four_at(stage, X##_place(line, along) + X##_place(0, 4)) = x.hi;            \
            }                                                                               \
        })                                                                                  \
    }
DEFINE_STAGING(lhs)
DEFINE_STAGING(rhs)

// `lhs` and `rhs` point at the work-item's own rows and columns.
INLINE void multiply(sum8* sums, local sum_t* lhs, local sum_t* rhs) {
    UNROLLED for (int k = 0; k < DEPTH; k++) {
        const sum8 w = (sum8)(four_at(rhs, rhs_place(k, 0)), four_at(rhs, rhs_place(k, 4)));
#if ITEM_M % 4 == 0
        UNROLLED for (int r = 0; r < ITEM_M; r += 4) {
            const sum4 x = four_at(lhs, lhs_place(k, r));
            sums[r] += x.s0 * w, sums[r + 1] += x.s1 * w;
            sums[r + 2] += x.s2 * w, sums[r + 3] += x.s3 * w;
        }
#else
        UNROLLED for (int r = 0; r < ITEM_M; r++) sums[r] += lhs[lhs_place(k, r)] * w;
#endif
    }
}

// The sums of row m over the group that begins at k, as they go into the total.
INLINE total8 k_group_total(PARAMS, sum8 sums, idx b, idx m, idx n, idx k) {
#if SUMS_INTEGERS
    m = min(m, M - 1);
#define column(lane) min(n + lane, (idx)N - 1)
#if HAS_src_reductions
#define term(lane) zero_point_term(ARGS, b, m, column(lane), k)
    if (k % K_GROUP == 0) sums += EACH_LANE(sum8, term, (int8)(0, 1, 2, 3, 4, 5, 6, 7));
#endif
#if !SRC_SCALE_IS_LATE || !WEIGHTS_SCALE_IS_LATE
#define scale(lane) (WEIGHTS_SCALE_IS_LATE ? (real)1 : weights_scales_load(b, k, column(lane)))
    return convert_real8(sums) * (SRC_SCALE_IS_LATE ? (real)1 : src_scales_load(b, m, k)) *
           EACH_LANE(real8, scale, (int8)(0, 1, 2, 3, 4, 5, 6, 7));
#endif
#endif
    return convert_total8(sums);
}

kernel THREAD_WIDTH __attribute__((reqd_work_group_size(THREADS, 1, 1))) void gemm_tiled(PARAMS) {
    local sum_t lhs[2][STAGE_SIZE(lhs)] __attribute__((aligned(32)));
    local sum_t rhs[2][STAGE_SIZE(rhs)] __attribute__((aligned(32)));
    // Pairs of work-items share their columns, which halves the reads of local memory.
    const uint id = get_local_id(0);
    const uint row = (id / (2 * LANES_N) * 2 + id % 2) * ITEM_M, column = id / 2 % LANES_N * 8;
    const uint tiles_m = TILES_PER_SHEET(TILE_M), tiles_n = CEIL_DIV((uint)N, TILE_N);
    const uint tile = get_group_id(0) / tiles_m, sheet = tile / tiles_n, split = sheet % SPLITS;
    ENTER_ROW_TILE(b, m0, sheet / SPLITS, get_group_id(0) % tiles_m, TILE_M);
    const idx n0 = tile % tiles_n * TILE_N, m = m0 + row, n = n0 + column;
    const idx first_k = k_start(b) + split * SPLIT_LENGTH;
    const idx last_k = first_k + min((idx)SPLIT_LENGTH, k_end(b) - first_k);

    sum8 sums[ITEM_M];
    total8 totals[ITEM_M];
    UNROLLED for (int r = 0; r < ITEM_M; r++) sums[r] = 0, totals[r] = 0;
    lhs_t8 lhs_runs[TURNS(lhs)];
    rhs_t8 rhs_runs[TURNS(rhs)];
#define k_group_end(start) (IN_K_GROUPS ? start + min((idx)K_GROUP, last_k - start) : last_k)
    idx k = first_k, start = k, end = k_group_end(k);
    if (!RAGGED_K || k < last_k) {
        lhs_fetch(ARGS, lhs_runs, b, m0, k, end);
        rhs_fetch(ARGS, rhs_runs, b, n0, k, end);
    }
#pragma unroll 1
    for (int side = 0; k < last_k; side ^= 1) {
        lhs_stage(ARGS, lhs[side], lhs_runs, b, m0, k, end);
        rhs_stage(ARGS, rhs[side], rhs_runs, b, n0, k, end);
        k += DEPTH;
        const bool ends_k_group = IN_K_GROUPS && k >= end;
        if (ends_k_group) k = end, end = k_group_end(k);
        if (k < last_k) {
            lhs_fetch(ARGS, lhs_runs, b, m0, k, end);
            rhs_fetch(ARGS, rhs_runs, b, n0, k, end);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        multiply(sums, lhs[side] + row, rhs[side] + rhs_place(0, column));
        if (ends_k_group) {
            UNROLLED for (int r = 0; r < ITEM_M; r++)
                totals[r] += k_group_total(ARGS, sums[r], b, m + r, n, start), sums[r] = 0;
            start = k;
        }
    }

    // The rows move up, so that there is one copy of the epilogue, and yet no indexed register.
    const idx rows = n < N ? min((idx)ITEM_M, M - m) : 0;
#pragma unroll 1
    for (int done = 0; done < rows; done++) {
        const total8 total = IN_K_GROUPS ? totals[0] : k_group_total(ARGS, sums[0], b, m + done, n, start);
        deliver8(ARGS, total, split, b, m + done, n);
        UNROLLED for (int r = 1; r < ITEM_M; r++) sums[r - 1] = sums[r], totals[r - 1] = totals[r];
    }
}
