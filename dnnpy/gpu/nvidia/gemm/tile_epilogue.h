// From a warp's sums to dst.
//
// The tensor cores scatter a row over four lanes. So the sums pass through 4 KB of shared memory, a
// chunk of CHUNK_M x CHUNK_N at a time, and come back as runs of 8 columns for the epilogue.
// The including file defines CHUNKS, the steps CHUNK_STEP_M and CHUNK_STEP_N between chunks, and
// `stage_chunk`, which writes one chunk at `chunk_offset`s.
//
// With split K, the splits own the runs in turn. A warp leaves those that others own in the
// scratchpad, keeps its own in shared memory, meets the other splits (split_k.h), and adds their sums
// to its own, always in the same order.

#include "gpu/nvidia/gemm/split_k.h"

#define RUNS_PER_CHUNK (CHUNK_M * CHUNK_N / 256)
#define RUNS (CHUNKS * RUNS_PER_CHUNK)
#define PARTIALS_AT_ONCE (RUNS > 8 ? 12 : 8)
#define KEPT_BYTES (CEIL_DIV(RUNS, 2) * 1024)

// Where run `run` of this lane lies, from the warp's corner.
INLINE int2 run_place(int lane, int run) {
    const int chunk = run / RUNS_PER_CHUNK, cell = run % RUNS_PER_CHUNK * 32 + lane;
    return (int2)(chunk * CHUNK_STEP_M + cell / (CHUNK_N / 8),
                  chunk * CHUNK_STEP_N + cell % (CHUNK_N / 8) * 8);
}

// Scales that are constant along K are applied to the sums.
#define outer_scales(width, b, m, n)                                   \
    ((SCALES_SRC ? src_scales_load(b, m, 0) : 1.0f) *                  \
     (SCALES_WEIGHTS ? weights_scales_load##width(b, 0, n) : (real##width)1))

INLINE dst_t8 whole_run(PARAMS, sum_t8 sums, Sides sides, int b, int m, int n) {
#if EXACT_SUMS
    return sums;
#else
    return dst_encode8(epilogue8_with(ARGS, convert_float8(sums) * outer_scales(8, b, m, n), sides, b, m, n));
#endif
}

INLINE void finish_run(PARAMS, sum_t8 sums, Work work, int m, int n) {
    const int b = work.b;
    if (m >= bottom_of(work) || n >= N) return;
    if (N % 8 == 0 || n + 8 <= N) {
        dst_put8(b, m, n, whole_run(ARGS, sums, fetch_sides(ARGS, b, m, n), b, m, n));
        return;
    }
    NO_UNROLL for (; n < N; n++, sums = sums.s12345670) {
#if EXACT_SUMS
        dst_put(dst_offset(b, m, n), sums.s0);
#else
        store_result(sums.s0 * outer_scales(, b, m, n), b, m, n);
#endif
    }
}

// Finishes the runs of a chunk at an edge. It rotates them, to keep one copy of the epilogue.
INLINE void finish_runs(PARAMS, sum_t8 runs[RUNS_PER_CHUNK], Work work, int2 corner, int first) {
    const int lane = fresh_lane();
    NO_UNROLL for (int run = first; run < first + RUNS_PER_CHUNK; run++) {
        finish_run(ARGS, runs[0], work, corner.x + run_place(lane, run).x, corner.y + run_place(lane, run).y);
        UNROLL for (int j = 1; j < RUNS_PER_CHUNK; j++) runs[j - 1] = runs[j];
    }
}

INLINE bool run_exists(PARAMS, Work work, int2 corner, int lane, int run) {
    const int2 at = corner + run_place(lane, run);
    return run < RUNS && at.x < bottom_of(work) && at.y < N;
}

// A run takes two places, 32 apart, so that a warp's accesses are whole lines.
#define place_of(split, run) (((split) * RUNS + (run)) * 64)

// Goes through this split's runs, and for each through the other splits.
INLINE void add_other_splits(PARAMS, global const sum_t4* partials, local sum_t4* kept, Work work, int2 corner) {
    int run = work.split, other = 0;
    NO_UNROLL while (run < RUNS) {
        const int lane = fresh_lane();
        uint8 words[PARTIALS_AT_ONCE];
        uint exists = 0, is_last = 0;
        UNROLL for (int i = 0; i < PARTIALS_AT_ONCE; i++) {
            global const sum_t4* from = partials + place_of(other + (other >= work.split), run);
            const bool is_sent = run_exists(ARGS, work, corner, lane, run);
            words[i] = (uint8)(load_coherent(from, is_sent), load_coherent(from + 32, is_sent));
            exists |= is_sent << i;
            if (++other == SPLITS - 1) other = 0, run += SPLITS, is_last |= 1 << i;
        }
        UNROLL for (int i = 0; i < PARTIALS_AT_ONCE; i++) {
            if (exists >> i & 1) kept[0] += as_sum_t4(words[i].lo), kept[32] += as_sum_t4(words[i].hi);
            kept += (is_last >> i & 1) * 64;
        }
    }
}

INLINE void finish_own_runs(PARAMS, local const sum_t4* kept, Work work, int2 corner) {
    NO_UNROLL for (int run = work.split; run < RUNS; run += SPLITS, kept += 64) {
        const int2 at = corner + run_place(fresh_lane(), run);
        finish_run(ARGS, (sum_t8)(kept[0], kept[32]), work, at.x, at.y);
    }
}

#define is_whole(work, top, left) ((top) + CHUNK_M <= bottom_of(work) && (left) + CHUNK_N <= N)

// Loads post-op operands before a chunk is staged. Beside their use, the compiler would let each
// load wait for the one before.
INLINE void fetch_chunk(PARAMS, Sides sides[RUNS_PER_CHUNK], Work work, int top, int left) {
    const int lane = fresh_lane();
    if (is_whole(work, top, left))
        UNROLL for (int i = 0; i < RUNS_PER_CHUNK; i++)
            sides[i] = fetch_sides(ARGS, work.b, top + run_place(lane, i).x, left + run_place(lane, i).y);
}

// `corner` is the first element of warp number `warp`, of WARPS that hold sums. With split K it needs
// KEPT_BYTES at `keep`.
INLINE void finish_tile(PARAMS, const sum_t* sums, local uchar* staging, local uchar* keep, Work work, int warp,
                        int2 corner) {
    if (corner.x >= M || corner.y >= N) return;
    const int slot = work.slot * WARPS + warp;
    global sum_t4* partials = (global sum_t4*)partial_ptr + slot * SPLITS * RUNS * 64 + get_local_id(0) % 32;
    local sum_t4* kept = (local sum_t4*)keep + get_local_id(0) % 32;
    Sides sides[RUNS_PER_CHUNK];
    if (work.splits == 1) fetch_chunk(ARGS, sides, work, corner.x, corner.y);
    NO_UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        const int top = corner.x + chunk * CHUNK_STEP_M, left = corner.y + chunk * CHUNK_STEP_N;
        if (top >= M || left >= N) break;
        const int lane = fresh_lane();
        sync_warp();
        // The loop stays rolled, to keep one copy of the epilogue, but registers take only constant
        // indices. A compiler that saw `c == chunk` would index the sums by `chunk`, on the stack.
        const uint turn = opaque(1 << chunk);
        UNROLL for (int c = 0; c < CHUNKS; c++)
            if (turn >> c & 1) stage_chunk(staging, sums, c, lane);
        sync_warp();
        sum_t8 runs[RUNS_PER_CHUNK];
        UNROLL for (int i = 0; i < RUNS_PER_CHUNK; i++) {
            const int2 at = run_place(lane, i);
            runs[i].lo = *(local sum_t4*)(staging + chunk_offset(at.x, at.y));
            runs[i].hi = *(local sum_t4*)(staging + chunk_offset(at.x, at.y + 4));
        }
        if (work.splits > 1) {
            UNROLL for (int i = 0; i < RUNS_PER_CHUNK; i++) {
                const uint run = chunk * RUNS_PER_CHUNK + i, earlier = run / (uint)SPLITS;
                global sum_t4* to = partials + place_of(work.split, run);
                if (run - earlier * SPLITS == work.split) kept[64 * earlier] = runs[i].lo, kept[64 * earlier + 32] = runs[i].hi;
                else if (run_exists(ARGS, work, corner, lane, run)) to[0] = runs[i].lo, to[32] = runs[i].hi;
            }
        } else if (is_whole(work, top, left)) {
            dst_t8 results[RUNS_PER_CHUNK];
            UNROLL for (int i = 0; i < RUNS_PER_CHUNK; i++)
                results[i] = whole_run(ARGS, runs[i], sides[i], work.b, top + run_place(lane, i).x, left + run_place(lane, i).y);
            UNROLL for (int i = 0; i < RUNS_PER_CHUNK; i++)
                dst_put8(work.b, top + run_place(lane, i).x, left + run_place(lane, i).y, results[i]);
            if (chunk + 1 < CHUNKS) fetch_chunk(ARGS, sides, work, top + CHUNK_STEP_M, left + CHUNK_STEP_N);
        } else {
            finish_runs(ARGS, runs, work, corner, chunk * RUNS_PER_CHUNK);
        }
    }
    if (work.splits > 1) {
        meet_splits(split_k_ptr + slot * MAX_SPLITS * MAX_SPLITS, work.split, SPLITS);
        add_other_splits(ARGS, partials, kept, work, corner);
        finish_own_runs(ARGS, kept, work, corner);
    }
}
