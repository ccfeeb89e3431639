// From a warp's sums to dst.
//
// The tensor cores scatter a row over the lanes. So the sums pass through shared memory, 4 KB for each
// warp, in chunks of CHUNK_M x 64. They come back as runs of 8 columns, 8 lanes to a row, so that loads
// and stores take whole cache lines. The including file defines:
//
//   SHARERS        how many neighbouring warps fill a chunk; they then take its rows in turns of four
//   ADDENDS        how many of them hold a part of each sum; the parts are staged one below another
//   RUNS           how many runs a lane finishes
//   CHUNK_STEP_M, CHUNK_STEP_N     from one chunk to the next
//   stage_chunk    writes a warp's part of a chunk, at `chunk_offset`s
//
// With split K, each warp leaves its runs in the scratchpad and meets the other splits (split_k.h);
// then each adds up and finishes a share of them, always in the same order.

#include "gpu/nvidia/gemm/split_k.h"

#define HAS_OUTER_SCALES (SCALES_SRC && HAS_src_scales || SCALES_WEIGHTS && HAS_weights_scales || SUPER_SCALES_SUMS)
#define ONLY_ROUNDS (dst_bits == 16 && !HAS_EPILOGUE && !HAS_OUTER_SCALES && ADDENDS == 1)
#define RUN_STEP (4 * SHARERS)
#define RUNS_PER_CHUNK (RUNS < CHUNK_M / RUN_STEP ? RUNS : CHUNK_M / RUN_STEP)
#define CHUNKS CEIL_DIV(RUNS, RUNS_PER_CHUNK)
#define SPLITS_AT_ONCE (WARPS > 8 ? 2 : 4)  // What the registers hold.

// Where run `run` of this lane lies, from the first chunk's corner.
INLINE int2 run_place(uint warp, uint lane, uint run) {
    const int chunk = run / RUNS_PER_CHUNK;
    return (int2)(chunk * CHUNK_STEP_M + run % RUNS_PER_CHUNK * RUN_STEP + warp % SHARERS * 4 + lane / 8,
                  chunk * CHUNK_STEP_N + lane % 8 * 8);
}

// A barrier named by a register would reserve all 16, and so fewer work-groups would be resident.
INLINE void sync_sharers(uint warp) {
#if SHARERS == 1
    sync_warp();
#else
#define SYNC_IF_AMONG(sharers)                                                                \
    if (sharers < WARPS / SHARERS)                                                            \
        __asm__ volatile("{ .reg .pred p; setp.eq.u32 p, %0, %1; @p bar.sync %2, %3; }"       \
                         :: "r"(warp / SHARERS), "n"(sharers), "n"(2 + sharers), "n"(32 * SHARERS) : "memory");
    SYNC_IF_AMONG(0) SYNC_IF_AMONG(1) SYNC_IF_AMONG(2) SYNC_IF_AMONG(3)
#endif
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
INLINE void finish_runs(PARAMS, sum_t8 runs[RUNS_PER_CHUNK], Work work, int warp, int2 corner, int first, int step) {
    const int lane = fresh_lane();
    NO_UNROLL for (int i = 0, run = first; i < RUNS_PER_CHUNK && run < RUNS; i++, run += step) {
        const int2 place = corner + run_place(warp, lane, run);
        finish_run(ARGS, runs[0], work, place.x, place.y);
        UNROLL for (int j = 1; j < RUNS_PER_CHUNK; j++) runs[j - 1] = runs[j];
    }
}

INLINE void add_up_splits(PARAMS, global const sum_t4* parts, Work work, int warp, int2 corner, int share) {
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
        finish_runs(ARGS, totals, work, warp, corner, first, SPLITS);
    }
}

#define is_whole(work, start) ((start).x + RUNS_PER_CHUNK * RUN_STEP <= bottom_of(work) && (start).y + 64 <= N)

// Loads scales and post-op operands a chunk ahead. Beside their use, the compiler would let each load wait
// for the one before.
INLINE void fetch_chunk(PARAMS, RunOperands operands[RUNS_PER_CHUNK], Work work, int warp, int2 start) {
    const int lane = fresh_lane();
    if (is_whole(work, start))
        UNROLL for (int i = 0; i < RUNS_PER_CHUNK; i++) {
            const int2 place = start + run_place(warp, lane, i);
            operands[i] = fetch_run(ARGS, work.b, place.x, place.y);
        }
}

INLINE void read_runs(local const uchar* staging, sum_t8 runs[RUNS_PER_CHUNK], int warp, int lane) {
    const int own = opaque(chunk_offset(run_place(warp, lane, 0).x, run_place(warp, lane, 0).y));
#define STAGED_FOUR(row, column) *(local const sum_t4*)(staging + moved(own, chunk_offset(row, column)))
    UNROLL for (int i = 0; i < RUNS_PER_CHUNK; i++)
        UNROLL for (int addend = 0; addend < ADDENDS; addend++) {
            const int row = addend * CHUNK_M + i * RUN_STEP;
            const sum_t8 part = (sum_t8)(STAGED_FOUR(row, 0), STAGED_FOUR(row, 4));
            runs[i] = addend ? runs[i] + part : part;
        }
}

#if ONLY_ROUNDS
// Shared memory bounds the epilogue. If that only rounds the sums to 16 bits, it is done before they are staged,
// and two chunks fit.
INLINE void store_rounded(PARAMS, const sum_t* sums, local uchar* staging, Work work, uint warp, int2 corner) {
    const int lane = fresh_lane(), own = opaque(rounded_offset(run_place(warp, lane, 0).x, run_place(warp, lane, 0).y));
#define HALF_FOR(chunk) (staging + (chunk) % 2 * CHUNK_M * 128)
    stage_chunk(HALF_FOR(0), sums, 0, warp, lane, true);
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        sync_sharers(warp);
        dst_t8 runs[RUNS_PER_CHUNK];
        UNROLL for (int i = 0; i < RUNS_PER_CHUNK; i++)
            runs[i] = *(local const dst_t8*)(HALF_FOR(chunk) + moved(own, rounded_offset(i * RUN_STEP, 0)));
        if (chunk + 1 < CHUNKS) stage_chunk(HALF_FOR(chunk + 1), sums, chunk + 1, warp, lane, true);
        UNROLL for (int i = 0, run = chunk * RUNS_PER_CHUNK; i < RUNS_PER_CHUNK; i++, run++) {
            const int2 place = corner + run_place(warp, lane, run);
            if (run < RUNS && place.x < bottom_of(work) && (N % TILE_N == 0 || place.y < N))
                dst_put8(work.b, place.x, place.y, runs[i]);
        }
    }
    sync_sharers(warp);
}
#endif

// `staging` is that of all WARPS warps, and `corner` the first element of this warp's first chunk.
INLINE void finish_tile(PARAMS, const sum_t* sums, Invariants invariants, local uchar* staging, Work work, uint warp, int2 corner) {
#if HAS_offsets
    rt.m = work.end;
#endif
    if (corner.x >= M || corner.y >= N) return;
    staging += warp / SHARERS * SHARERS * 4096;
#if ONLY_ROUNDS
    if (N % 8 == 0 && work.splits <= 1) {
        store_rounded(ARGS, sums, staging, work, warp, corner);
        return;
    }
#endif
    const int slot = work.slot * WARPS + warp;
    global sum_t4* parts = (global sum_t4*)partial_ptr + slot * SPLITS * RUNS * 64 + get_local_id(0) % 32;
    RunOperands operands[RUNS_PER_CHUNK];
    if (work.splits <= 1) fetch_chunk(ARGS, operands, work, warp, corner);
    stage_chunk(staging, sums, 0, warp, fresh_lane(), false);
    NO_UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        const int2 step = (int2)(CHUNK_STEP_M, CHUNK_STEP_N), start = corner + chunk * step;
        if (start.x >= M || start.y >= N) break;
        const int lane = fresh_lane();
        sum_t8 runs[RUNS_PER_CHUNK];
        sync_sharers(warp);
        read_runs(staging, runs, warp, lane);
        sync_sharers(warp);
        // The next chunk is staged while this one is finished. The loop stays rolled, to keep one copy of the epilogue,
        // but registers take only constant indices: a compiler that saw `c == chunk + 1` would put the sums on the stack.
        const uint turn = opaque(2 << chunk);
        UNROLL for (int c = 1; c < CHUNKS; c++)
            if (turn >> c & 1) stage_chunk(staging, sums, c, warp, lane, false);
        if (work.splits > 1) {
            UNROLL for (int i = 0, run = chunk * RUNS_PER_CHUNK; i < RUNS_PER_CHUNK; i++, run++) {
                global sum_t4* to = parts + (work.split * RUNS + run) * 64;
                if (RUNS % RUNS_PER_CHUNK == 0 || run < RUNS) to[0] = runs[i].lo, to[32] = runs[i].hi;
            }
        } else if (is_whole(work, start)) {
            RunResult results[RUNS_PER_CHUNK];
            UNROLL for (int i = 0; i < RUNS_PER_CHUNK; i++) {
                const int2 place = start + run_place(warp, lane, i);
                results[i] = whole_run(ARGS, runs[i], invariants, operands[i], work.b, place.x, place.y);
            }
            UNROLL for (int i = 0; i < RUNS_PER_CHUNK; i++) {
                const int2 place = start + run_place(warp, lane, i);
                put_run(work.b, place.x, place.y, results[i]);
            }
            if (chunk + 1 < CHUNKS) fetch_chunk(ARGS, operands, work, warp, start + step);
        } else {
            finish_runs(ARGS, runs, work, warp, corner, chunk * RUNS_PER_CHUNK, 1);
        }
    }
    if (work.splits > 1) {
        global uint* place = split_k_ptr + slot * 8;  // A sector of its own.
        const uint shares = meet_splits(place, work.split, SPLITS);
        NO_UNROLL for (uint left = shares; left; left &= left - 1)
            add_up_splits(ARGS, parts, work, warp, corner, popcount(left - 1 & ~left));
    }
}
