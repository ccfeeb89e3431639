// The gemm for sm_80 and later. A work-group of four warps makes one tile (tile_order.h).
//
//    global memory --cp.async--> STAGES stages, TILE_K deep --ldmatrix--> two sets of fragments
//                                                                          --mma.sync--> sums
//
// Copies run STAGES - 1 steps ahead, and fragments one slice (32 bytes of K) ahead.
// Dense: the warps lie 2 x 2 over the tile. PACKED: each takes one strip and all the tokens.
//
// Operands A (src) and B (weights) are lines of bytes, X_LINE_BYTES apart, with K along the line
// unless X_TRANSPOSED. A transposed operand is staged in panels, each 128 bytes of TILE_K lines.

#include "gpu/nvidia/ptx.h"
#include "gpu/nvidia/gemm/tile_order.h"

#define WARPS 4
#define K_BYTES (TILE_K * ELEMENT_BYTES)
#define SLICES (K_BYTES / 32)
#define A_BYTES (TILE_M * K_BYTES)
#if PACKED
#define WARP_M TILE_M
#define WARP_N 32
#include "gpu/nvidia/gemm/fragments_packed.h"
#define B_BYTES (WARPS * STRIP_BYTES)
#else
#define WARP_M (TILE_M / 2)
#define WARP_N 64
#include "gpu/nvidia/gemm/fragments_dense.h"
#define B_BYTES (TILE_N * K_BYTES)
#endif
#include "gpu/nvidia/gemm/tile_output.h"

#define STAGE_BYTES (A_BYTES + B_BYTES)

// Stages `lines` lines of `width` bytes, from `from`. Of those, `real_lines` and `real_width` exist;
// the rest become zeros.
INLINE void copy_lines(uint to, global const uchar* from, long line_bytes, int lines, int width,
                       int real_lines, int real_width, int panel_width) {
    const int across = width / 16, byte = get_local_id(0) % across * 16;
    const int size = clamp(real_width - byte, 0, 16);
    UNROLL for (int first = 0; first < lines; first += 128 / across) {
        const int line = first + get_local_id(0) / across;
        const int place = (byte / panel_width * lines + line) * panel_width + byte % panel_width;
        if (lines * across % 128 == 0 || line < lines)
            copy_async(to + swizzled(place), from + line * line_bytes + byte, line < real_lines ? size : 0);
    }
}

// `tile` of the operand's `extent` rows or columns, from `first`, at depth k.
INLINE void copy_dense(PARAMS, uint to, global const uchar* matrix, long line_bytes, bool transposed,
                       int tile, int first, int extent, int k) {
    if (transposed)
        copy_lines(to, matrix + k * line_bytes + first * 2L, line_bytes, TILE_K, tile * 2,
                   K - k, min(extent - first, tile) * 2, min(tile * 2, 128));
    else
        copy_lines(to, matrix + first * line_bytes + (long)k * ELEMENT_BYTES, line_bytes, tile, K_BYTES,
                   extent - first, min(K - k, TILE_K) * ELEMENT_BYTES, K_BYTES);
}

INLINE void copy_stage(PARAMS, uint stage, Work work, int step) {
    if (step < work.end_step) {
        const int k = step * TILE_K;
        copy_dense(ARGS, stage, A_POINTER + A_MATRIX_BYTES(work.b), A_LINE_BYTES, A_TRANSPOSED,
                   TILE_M, work.m, M, k);
        global const uchar* weights = B_POINTER + B_MATRIX_BYTES(work.b);
#if PACKED
        const long strip_bytes = CEIL_DIV(K, 32) * 512L * BLOCKS;
        copy_lines(stage + A_BYTES, weights + work.n / 32 * strip_bytes + (long)step * STRIP_BYTES, strip_bytes,
                   WARPS, STRIP_BYTES, CEIL_DIV(N - work.n, 32),
                   CEIL_DIV(min(K - k, TILE_K), 32) * 512 * BLOCKS, STRIP_BYTES);
#else
        copy_dense(ARGS, stage + A_BYTES, weights, B_LINE_BYTES, B_TRANSPOSED, TILE_N, work.n, N, k);
#endif
    }
    commit_copies();
}

// One slice of 16 rows or columns from `first`: the first and last 8 of them over the slice's first
// 16 bytes, and then over its last. `pairs_lines` swaps the middle two, as a B operand wants them.
INLINE uint4 load_sixteen(uint operand, bool transposed, int tile, int first, int slice, bool pairs_lines) {
    const int lane = get_local_id(0) % 32;
    const int later_lines = lane / (pairs_lines ? 16 : 8) % 2, later_k = lane / (pairs_lines ? 8 : 16) % 2;
    if (transposed) {
        const int panel_width = min(tile * 2, 128), byte = (first + 8 * later_lines) * 2;
        const int line = byte / panel_width * TILE_K + slice * 16 + later_k * 8 + lane % 8;
        return load_matrices_transposed(operand + swizzled(line * panel_width + byte % panel_width));
    }
    const int line = first + 8 * later_lines + lane % 8;
    const uint4 words = load_matrices(operand + swizzled(line * K_BYTES + slice * 32 + later_k * 16));
    if (ELEMENT_BYTES < 4) return words;
    return (uint4)(round_tf32(words.x), round_tf32(words.y), round_tf32(words.z), round_tf32(words.w));
}

// `high` are the A operands of mma.sync, and each of `wide` is two B operands.
#define HIGH ((PACKED ? WARP_N : WARP_M) / 16)
#define WIDE ((PACKED ? WARP_M : WARP_N) / 16)
typedef struct {
    uint4 high[HIGH], wide[WIDE];
} Fragments;

// The present piece's factors, and the bits of the next one's, which are still on their way.
typedef struct {
    uint8 factors;
    uint4 scales, zeros;
} Parameters;

#if PACKED
INLINE void request_parameters(PARAMS, Parameters* p, Work work, int k) {
    const int n = work.n + get_local_id(0) / 4 * 4;
    k = min(k, K - 1);
    p->scales = SCALES_INSIDE ? weights_scales_quad(work.b, k, n) : (uint4)0;
    p->zeros = weights_zero_points_quad(work.b, k, n);
}

INLINE Fragments load_fragments(PARAMS, uint stage, Parameters* p, Work work, int step, int slice) {
    if (slice % (2 * PIECE) == 0) {
#define WORDS(r) column_words(weights_scales_of_quad(p->scales, r), weights_zero_points_of_quad(p->zeros, r), r)
        const uint8 words = (uint8)(WORDS(0), WORDS(1), WORDS(2), WORDS(3));
        p->factors = (uint8)(words.even, words.odd);
        request_parameters(ARGS, p, work, step * TILE_K + slice * 16 + PIECE * 32);
    }
    Fragments f;
    const uint8 words = load_unit(stage + A_BYTES, get_local_id(0) / 32, slice / 2);
    UNROLL for (int j = 0; j < WIDE; j++) f.wide[j] = load_sixteen(stage, false, TILE_M, 16 * j, slice, true);
    UNROLL for (int i = 0; i < HIGH; i++) f.high[i] = dequantize(words, p->factors, i, slice % 2);
    return f;
}
#else
INLINE Fragments load_fragments(PARAMS, uint stage, Parameters* p, Work work, int step, int slice) {
    const int m = get_local_id(0) / 64 * WARP_M, n = get_local_id(0) / 32 % 2 * WARP_N;
    Fragments f;
    UNROLL for (int i = 0; i < HIGH; i++) f.high[i] = load_sixteen(stage, A_TRANSPOSED, TILE_M, m + 16 * i, slice, false);
    UNROLL for (int j = 0; j < WIDE; j++) f.wide[j] = load_sixteen(stage + A_BYTES, B_TRANSPOSED, TILE_N, n + 16 * j, slice, true);
    return f;
}
#endif

INLINE void multiply(sum_t* sums, const Fragments* f) {
    UNROLL for (int j = 0; j < WIDE; j++)
        UNROLL for (int i = 0; i < HIGH; i++) {
            mma(sums + (i * WIDE + j) * 8, f->high[i], f->wide[j].x, f->wide[j].y);
            mma(sums + (i * WIDE + j) * 8 + 4, f->high[i], f->wide[j].z, f->wide[j].w);
        }
}

kernel __attribute__((reqd_work_group_size(32 * WARPS, 1, 1))) void mma_gemm(PARAMS) {
    local uchar stages[STAGES * STAGE_BYTES] __attribute__((aligned(128)));
    const uint first_stage = shared_address(stages), last_stage = first_stage + (STAGES - 1) * STAGE_BYTES;
    const Work work = find_work(ARGS, get_group_id(0));

    Parameters parameters;
#if PACKED
    request_parameters(ARGS, &parameters, work, work.first_step * TILE_K);
#endif
    UNROLL for (int i = 0; i < STAGES - 1; i++)
        copy_stage(ARGS, first_stage + i * STAGE_BYTES, work, work.first_step + i);
    wait_copies(STAGES - 2);
    barrier(CLK_LOCAL_MEM_FENCE);

    sum_t sums[HIGH * WIDE * 8] = {};
    uint stage = first_stage, free_stage = last_stage;
    Fragments next = load_fragments(ARGS, stage, &parameters, work, work.first_step, 0);
    NO_UNROLL for (int step = work.first_step; step < work.end_step; step++) {
        UNROLL for (int slice = 1; slice <= SLICES; slice++) {
            if (slice == SLICES) {
                wait_copies(STAGES - 2);
                barrier(CLK_LOCAL_MEM_FENCE);
                free_stage = stage;
                stage = stage == last_stage ? first_stage : stage + STAGE_BYTES;
            }
            const Fragments present = next;
            next = load_fragments(ARGS, stage, &parameters, work, step + slice / SLICES, slice % SLICES);
            if (slice == 1) copy_stage(ARGS, free_stage, work, step + STAGES - 1);
            multiply(sums, &present);
        }
    }

    barrier(CLK_LOCAL_MEM_FENCE);
    const int warp = get_local_id(0) / 32;
    const int2 corner = PACKED ? (int2)(0, warp * WARP_N) : (int2)(warp / 2 * WARP_M, warp % 2 * WARP_N);
    finish_tile(ARGS, sums, stages + warp * 4096, work, warp, (int2)(work.m, work.n) + corner);
}
