// Loads one step of each operand. SRC_LOAD and WEIGHTS_LOAD say how:
//
// PACKED     block reads of the layout in xmx_packed.h
// COPIED     the same, of a copy that xmx_pack.cl has made
// K_RUNS     a block read for each row of src; a run of words for each lane's column of weights
// K_RUNS_2D  2D loads of rows of src; transposing ones of columns of weights
// N_RUNS_2D  2D loads that interleave rows of weights
//
// Each gives zeros beyond K, or is used only where K is whole steps.

#include "gpu/intel/gemm/xmx_packed.h"
#if USES_2D
#include "gpu/intel/block_2d.h"
#endif

#if DEPTH == 1
#define DEPTH_COUNT
#define AT_DEPTH(vector, d) (vector)
#else
#define AT_DEPTH(vector, d) (vector)[d]
#if DEPTH == 2
#define DEPTH_COUNT 2
#else
#define DEPTH_COUNT 4
#endif
#endif

#if SRC_LOAD == K_RUNS_2D
INLINE Surface src_surface(PARAMS, Work at, idx k) {
    return surface_at(src_ptr + src_offset(at.b, at.m, 0), K * (src_bits / 8), min(M - at.m, (idx)ROWS),
                      SRC_PITCH, k * (src_bits / 8));
}
// The built-ins' names need plain numbers. One load takes up to 32 rows of two fragments.
#if ROWS > 32
#define LOADED_ROWS 32
#else
#define LOADED_ROWS ROWS
#endif
#if DEPTH == 1
#define LOADED_DEPTH 1
#else
#define LOADED_DEPTH 2
#endif
#if src_bits == 8
#define LOADED_K 32
#else
#define LOADED_K 16
#endif
#elif SRC_LOAD == COPIED
INLINE global const int* packed_rows(PARAMS, Work at, int i, idx k) {
    const long line = (long)(src_IS_BATCHED ? at.b : 0) * CEIL_DIV(M, FRAGMENT_ROWS)
                    + (uidx)ROW(at, i * FRAGMENT_ROWS) / FRAGMENT_ROWS;
    return src_copy_ptr + (line * PADDED_K + k) * FRAGMENT_ROWS / FIELDS;
}
#endif

INLINE void load_src(PARAMS, Work at, idx k, FragmentA a[DEPTH][ROW_FRAGMENTS]) {
#if SRC_LOAD == K_RUNS_2D
    UNROLLED for (int d = 0; d < DEPTH; d += LOADED_DEPTH)
        UNROLLED for (int y = 0; y < ROWS; y += LOADED_ROWS) {
            const Surface surface = src_surface(ARGS, at, k + d * FRAGMENT_K);
            FragmentA loaded[LOADED_DEPTH][LOADED_ROWS / 8];
            load_2d(read, src_bits, LOADED_ROWS, LOADED_K, LOADED_DEPTH, surface, y, (ushort*)loaded);
            UNROLLED for (int e = 0; e < LOADED_DEPTH; e++)
                UNROLLED for (int i = 0; i < LOADED_ROWS / 8; i++) a[d + e][y / 8 + i] = loaded[e][i];
        }
#elif SRC_LOAD == COPIED
    UNROLLED for (int d = 0; d < DEPTH; d++) FOR_ROWS(i)
        a[d][i] = read_block(A_BITS, ROW_COUNT, packed_rows(ARGS, at, i, k) + d * FRAGMENT_ROWS * 8);
#else
    FOR_ROWS(i) UNROLLED for (int r = 0; r < FRAGMENT_ROWS; r++) {
        global const src_t* row = src_ptr + src_offset(at.b, ROW(at, i * FRAGMENT_ROWS + r), k);
        const PASTE(A_WORD, DEPTH_COUNT) run = read_block(A_BITS, DEPTH_COUNT, row);
        UNROLLED for (int d = 0; d < DEPTH; d++) AT_ROW(a[d][i], r) = AT_DEPTH(run, d);
    }
#endif
}

// A lane's codes for one step of one column: WORDS words, in vectors of up to 8.
#define WORDS (STEP / PER_WORD)
#if WORDS == 2
#define VECTOR_WORDS 2
#elif WORDS == 4
#define VECTOR_WORDS 4
#else
#define VECTOR_WORDS 8
#endif
#define VECTORS (WORDS / VECTOR_WORDS)
typedef PASTE(uint, VECTOR_WORDS) Codes;

#define IS_INTERLEAVED (WEIGHTS_LOAD == PACKED || WEIGHTS_LOAD == COPIED)
#define weights_address(b, k, n) \
    (global const uint*)(weights_ptr + (weights_offset(b, k, n) >> (weights_bits == 4)))

#if IS_INTERLEAVED
INLINE global const uint* packed_columns(PARAMS, Work at, int j, idx k) {
    const uidx panel = (uidx)min(at.n + j * LANES, (idx)N - 1) / LANES;
#if WEIGHTS_LOAD == PACKED
    global const uint* words = weights_address(at.b, 0, panel * LANES);
#else
    const long before = (long)(weights_IS_BATCHED ? at.b : 0) * CEIL_DIV(N, LANES) + panel;
    global const uint* words = (global const uint*)weights_copy_ptr + before * (PADDED_K / PER_WORD) * LANES;
#endif
    return words + (long)((uidx)k / PER_WORD) * LANES;
}
#elif WEIGHTS_LOAD == K_RUNS_2D
INLINE Surface weights_surface(PARAMS, Work at, idx k) {
    return surface_at(weights_address(at.b, 0, at.n), K / PER_WORD * 4, min((idx)N - at.n, (idx)COLUMNS),
                      WEIGHTS_PITCH, (uidx)k / PER_WORD * 4);
}
#elif WEIGHTS_LOAD == N_RUNS_2D
INLINE Surface weights_surface(PARAMS, Work at, int j) {
    return surface_at(weights_address(at.b, 0, 0), N * (weights_bits / 8), K, WEIGHTS_PITCH,
                      (at.n + j * LANES) * (weights_bits / 8));
}
#endif

INLINE void load_weights(PARAMS, Work at, idx k, Codes codes[VECTORS][COLUMN_FRAGMENTS]) {
    UNROLLED for (int v = 0; v < VECTORS; v++) FOR_COLUMNS(j) {
        Codes loaded;
#if IS_INTERLEAVED
        global const uint* words = packed_columns(ARGS, at, j, k) + v * VECTOR_WORDS * LANES;
        loaded = read_block(32, VECTOR_WORDS, words);
#elif WEIGHTS_LOAD == K_RUNS
        loaded = PASTE(vload, VECTOR_WORDS)(v, weights_address(at.b, k, COLUMN(at, j)));
#elif WEIGHTS_LOAD == K_RUNS_2D
        const Surface surface = weights_surface(ARGS, at, k + v * 8 * PER_WORD);
        load_2d(read_transpose, 32, 16, 8, 1, surface, j * LANES, (uint*)&loaded);
#elif weights_bits == 8
        const Surface surface = weights_surface(ARGS, at, j);
        load_2d(read_transform, 8, 32, 16, 1, surface, k + v * 32, (uint*)&loaded);
#else
        const Surface surface = weights_surface(ARGS, at, j);
        load_2d(read_transform, 16, 16, 16, 1, surface, k + v * 16, (uint*)&loaded);
#endif
        codes[v][j] = loaded;
    }
}

// The sub-groups that share an operand each prefetch a part of it, some steps ahead. A few rows
// of src stay in the cache anyway.
#if USES_2D
#define PREFETCH_STEPS 3

INLINE void prefetch_run(global const void* start, int bytes) {
    global uchar* line = (global uchar*)start - (size_t)start % 64;
    const Surface surface = {line, 64, bytes / 64, 64, 0};
    UNROLLED for (int y = 0; y < bytes / 64; y += 8) prefetch_2d(8, surface, y);
}

INLINE void prefetch_step(PARAMS, Work at, idx k) {
    k = min(k + PREFETCH_STEPS * STEP, (idx)(K - 1) / STEP * STEP);
    UNROLLED for (int turn = 0; turn < (ROWS > 8 ? ROW_FRAGMENTS : 0); turn += SUBGROUPS_N) {
        const int i = (turn + at.across) % ROW_FRAGMENTS;
#if SRC_LOAD == K_RUNS_2D
        const Surface surface = src_surface(ARGS, at, k);
        prefetch_2d(8, surface, 8 * i);
#elif SRC_LOAD == COPIED
        prefetch_run(packed_rows(ARGS, at, i, k), DEPTH * FRAGMENT_ROWS * 32);
#endif
    }
    UNROLLED for (int turn = 0; turn < COLUMN_FRAGMENTS; turn += SUBGROUPS_M) {
        const int j = (turn + at.down) % COLUMN_FRAGMENTS;
#if IS_INTERLEAVED
        prefetch_run(packed_columns(ARGS, at, j, k), WORDS * LANES * 4);
#elif WEIGHTS_LOAD == K_RUNS_2D
        const Surface surface = weights_surface(ARGS, at, k);
        prefetch_2d(16, surface, j * LANES);
#elif WEIGHTS_LOAD == N_RUNS_2D
        const Surface surface = weights_surface(ARGS, at, j);
        UNROLLED for (int y = 0; y < STEP; y += 16) prefetch_2d(16, surface, k + y);
#endif
    }
}
#else
#define prefetch_step(...)
#endif
