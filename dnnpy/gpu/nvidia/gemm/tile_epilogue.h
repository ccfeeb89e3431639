// From a warp's sums to dst.
//
// The tensor cores scatter a row over four lanes. So the sums pass through 4 KB of shared memory, a
// chunk of CHUNK_M x CHUNK_N at a time, and come back as runs of 8 columns for the epilogue.
// The including file defines CHUNKS, the steps CHUNK_STEP_M and CHUNK_STEP_N between chunks, and
// `stage_chunk`, which writes one chunk at `chunk_offset`s.
//
// With split K, each warp leaves its sums in the scratchpad and meets the other splits (split_k.h);
// then each adds up and finishes a share of the runs, always in the same order.

#include "gpu/nvidia/gemm/split_k.h"

#define RUNS_PER_CHUNK (CHUNK_M * CHUNK_N / 256)
#define RUNS (CHUNKS * RUNS_PER_CHUNK)
#define SPLITS_AT_ONCE (WARPS > 8 ? 2 : 4)  // What the registers hold.

// Where run `run` of this lane lies, from the warp's corner.
INLINE int2 run_place(int lane, int run) {
    const int chunk = run / RUNS_PER_CHUNK, cell = run % RUNS_PER_CHUNK * 32 + lane;
    return (int2)(chunk * CHUNK_STEP_M + cell / (CHUNK_N / 8),
                  chunk * CHUNK_STEP_N + cell % (CHUNK_N / 8) * 8);
}

// Scales that are constant along K are applied to the sums.
#if SUPER_SCALES_SUMS
#define column_scales(width, b, n) weights_super_scales_load##width(b, 0, n)
#else
#define column_scales(width, b, n) (SCALES_WEIGHTS ? weights_scales_load##width(b, 0, n) : (real##width)1)
#endif
#define row_scale(b, m) (SCALES_SRC ? src_scales_load(b, m, 0) : 1.0f)
#define outer_scale(b, m, n) (row_scale(b, m) * column_scales(, b, n))

// What a run leaves in dst.
#ifdef GLU
#define RunResult dst_t4
#define put_run(b, m, n, raw) put_gated4(ARGS, raw, b, m, n)
#else
#define RunResult dst_t8
#define put_run dst_put8
#endif

// What is one number for all of dst is loaded once. Among a chunk's loads, it would wait for the slowest.
typedef struct {
    Constants constants;
    float scale;
} Invariants;

INLINE Invariants fetch_invariants(PARAMS) {
    return (Invariants){fetch_constants(ARGS), (ROW_SCALES_VARY ? 1 : row_scale(0, 0)) * (COLUMN_SCALES_VARY ? 1 : column_scales(, 0, 0))};
}

typedef struct {
    Sides sides;
    float8 column_scales;
    float row_scale;
} RunOperands;

INLINE RunOperands fetch_run(PARAMS, int b, int m, int n) {
    return (RunOperands){fetch_sides(ARGS, b, m, n), COLUMN_SCALES_VARY ? column_scales(8, b, n) : (float8)1,
                         ROW_SCALES_VARY ? row_scale(b, m) : 1};
}

INLINE RunResult whole_run(PARAMS, sum_t8 sums, Invariants invariants, RunOperands operands, int b, int m, int n) {
    const float8 scaled = convert_float8(sums) * (invariants.scale * operands.row_scale * operands.column_scales);
#if EXACT_SUMS
    return sums;
#elif defined GLU
    return gated_result4(ARGS, scaled, b, m, n);
#else
    return dst_encode8(epilogue8_with(ARGS, scaled, invariants.constants, operands.sides, b, m, n));
#endif
}

INLINE void finish_run(PARAMS, sum_t8 sums, Work work, int m, int n) {
    const int b = work.b;
    if (m >= bottom_of(work) || n >= N) return;
    if (N % 8 == 0 || n + 8 <= N) {
        put_run(b, m, n, whole_run(ARGS, sums, fetch_invariants(ARGS), fetch_run(ARGS, b, m, n), b, m, n));
        return;
    }
#ifdef GLU
    NO_UNROLL for (; n < N; n += 2, sums = sums.s23456701) {
        const float gate = sums.s0 * outer_scale(b, m, n), up = sums.s1 * outer_scale(b, m, n + 1);
        dst_put(dst_offset(b, m, n / 2), gated_result(ARGS, gate, up, b, m, n));
    }
#else
    NO_UNROLL for (; n < N; n++, sums = sums.s12345670) {
#if EXACT_SUMS
        dst_put(dst_offset(b, m, n), sums.s0);
#else
        store_result(sums.s0 * outer_scale(b, m, n), b, m, n);
#endif
    }
#endif
}

// Finishes runs `first`, `first + step` and so on. It rotates them, to keep one copy of the epilogue.
INLINE void finish_runs(PARAMS, sum_t8 runs[RUNS_PER_CHUNK], Work work, int2 corner, int first, int step) {
    const int lane = fresh_lane();
    NO_UNROLL for (int i = 0, run = first; i < RUNS_PER_CHUNK && run < RUNS; i++, run += step) {
        finish_run(ARGS, runs[0], work, corner.x + run_place(lane, run).x, corner.y + run_place(lane, run).y);
        UNROLL for (int j = 1; j < RUNS_PER_CHUNK; j++) runs[j - 1] = runs[j];
    }
}

INLINE void add_up_splits(PARAMS, global const sum_t4* parts, Work work, int2 corner, int share) {
    NO_UNROLL for (int first = share; first < RUNS; first += RUNS_PER_CHUNK * SPLITS) {
        sum_t8 totals[RUNS_PER_CHUNK] = {};
        NO_UNROLL for (int split = 0; split < SPLITS; split += SPLITS_AT_ONCE) {
            uint8 loaded[SPLITS_AT_ONCE][RUNS_PER_CHUNK];
            UNROLL for (int s = 0; s < SPLITS_AT_ONCE; s++)
                UNROLL for (int i = 0; i < RUNS_PER_CHUNK; i++) {
                    const int run = first + i * SPLITS;
                    global const sum_t4* from = parts + ((split + s) * RUNS + run) * 64;
                    const bool exists = split + s < SPLITS && run < RUNS;
                    loaded[s][i] = (uint8)(load_coherent(from, exists), load_coherent(from + 32, exists));
                }
            UNROLL for (int s = 0; s < SPLITS_AT_ONCE; s++)
                UNROLL for (int i = 0; i < RUNS_PER_CHUNK; i++) totals[i] += as_sum_t8(loaded[s][i]);
        }
        finish_runs(ARGS, totals, work, corner, first, SPLITS);
    }
}

#define is_whole(work, top, left) ((top) + CHUNK_M <= bottom_of(work) && (left) + CHUNK_N <= N)

// Loads scales and post-op operands before a chunk is staged. Beside their use, the compiler would let each
// load wait for the one before.
INLINE void fetch_chunk(PARAMS, RunOperands operands[RUNS_PER_CHUNK], Work work, int top, int left) {
    const int lane = fresh_lane();
    if (is_whole(work, top, left))
        UNROLL for (int i = 0; i < RUNS_PER_CHUNK; i++)
            operands[i] = fetch_run(ARGS, work.b, top + run_place(lane, i).x, left + run_place(lane, i).y);
}

// `corner` is the first element of warp number `warp`, of FINISHING_WARPS.
INLINE void finish_tile(PARAMS, const sum_t* sums, Invariants invariants, local uchar* staging, Work work, int warp, int2 corner) {
#if HAS_offsets
    rt.m = work.end;
#endif
    if (corner.x >= M || corner.y >= N) return;
    const int slot = work.slot * FINISHING_WARPS + warp;
    global sum_t4* parts = (global sum_t4*)partial_ptr + slot * SPLITS * RUNS * 64 + get_local_id(0) % 32;
    RunOperands operands[RUNS_PER_CHUNK];
    if (work.splits == 1) fetch_chunk(ARGS, operands, work, corner.x, corner.y);
    sync_warp();
    stage_chunk(staging, sums, 0, fresh_lane());
    NO_UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        const int top = corner.x + chunk * CHUNK_STEP_M, left = corner.y + chunk * CHUNK_STEP_N;
        if (top >= M || left >= N) break;
        const int lane = fresh_lane(), own = opaque(chunk_offset(run_place(lane, 0).x, run_place(lane, 0).y));
        sync_warp();
        sum_t8 runs[RUNS_PER_CHUNK];
        UNROLL for (int i = 0; i < RUNS_PER_CHUNK; i++) {
            runs[i].lo = *(local sum_t4*)(staging + moved(own, chunk_offset(run_place(0, i).x, 0)));
            runs[i].hi = *(local sum_t4*)(staging + moved(own, chunk_offset(run_place(0, i).x, 4)));
        }
        sync_warp();
        // The next chunk is staged while this one is finished. The loop stays rolled, to keep one copy of the epilogue,
        // but registers take only constant indices: a compiler that saw `c == chunk + 1` would put the sums on the stack.
        const uint turn = opaque(2 << chunk);
        UNROLL for (int c = 1; c < CHUNKS; c++)
            if (turn >> c & 1) stage_chunk(staging, sums, c, lane);
        if (work.splits > 1) {
            UNROLL for (int i = 0; i < RUNS_PER_CHUNK; i++) {
                global sum_t4* to = parts + (work.split * RUNS + chunk * RUNS_PER_CHUNK + i) * 64;
                to[0] = runs[i].lo;
                to[32] = runs[i].hi;
            }
        } else if (is_whole(work, top, left)) {
            RunResult results[RUNS_PER_CHUNK];
            UNROLL for (int i = 0; i < RUNS_PER_CHUNK; i++)
                results[i] = whole_run(ARGS, runs[i], invariants, operands[i], work.b, top + run_place(lane, i).x, left + run_place(lane, i).y);
            UNROLL for (int i = 0; i < RUNS_PER_CHUNK; i++)
                put_run(work.b, top + run_place(lane, i).x, left + run_place(lane, i).y, results[i]);
            if (chunk + 1 < CHUNKS) fetch_chunk(ARGS, operands, work, top + CHUNK_STEP_M, left + CHUNK_STEP_N);
        } else {
            finish_runs(ARGS, runs, work, corner, chunk * RUNS_PER_CHUNK, 1);
        }
    }
    if (work.splits > 1) {
        global uint* place = split_k_ptr + slot * 8;  // A sector of its own.
        const uint shares = meet_splits(place, work.split, SPLITS);
        NO_UNROLL for (uint left = shares; left; left &= left - 1)
            add_up_splits(ARGS, parts, work, corner, popcount(left - 1 & ~left));
    }
}
