// The main loop of mma.cl: from stages in shared memory, through fragments, to a warp's sums.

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

// The present group's scales and offsets, and the bits of the next one's, which are still on their way.
#if PACKED
#include "gpu/nvidia/gemm/quads.h"

typedef struct {
    uint8 ready;
    Quads next;
} Parameters;

INLINE void request_parameters(PARAMS, Parameters* p, Work work, int k) {
    p->next = load_quads(ARGS, work.b, min(k, K - 1), work.n + get_local_id(0) / 4 * 4);
}

INLINE Fragments load_fragments(PARAMS, uint stage, Parameters* p, Work work, int step, int slice) {
    if (slice * 16 % GROUP_K == 0) {
#define WORDS(r) column_words(scale_of(p->next, r), zero_of(p->next, r), min_of(p->next, r), r)
        const uint8 words = (uint8)(WORDS(0), WORDS(1), WORDS(2), WORDS(3));
        p->ready = (uint8)(words.even, words.odd);
        request_parameters(ARGS, p, work, step * TILE_K + slice * 16 + GROUP_K);
    }
    Fragments f;
    const uint8 words = load_unit(stage + A_BYTES, get_local_id(0) / 32, slice / 2);
    UNROLL for (int j = 0; j < WIDE; j++) f.wide[j] = load_sixteen(stage, false, TILE_M, 16 * j, slice, true);
    UNROLL for (int i = 0; i < HIGH; i++) f.high[i] = dequantize(words, p->ready, i, slice % 2);
    return f;
}
#else
typedef char Parameters;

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

INLINE void mainloop(PARAMS, sum_t* sums, uint first_stage, Work work) {
    const uint last_stage = first_stage + (STAGES - 1) * STAGE_BYTES;
    Parameters parameters;
#if PACKED
    request_parameters(ARGS, &parameters, work, work.first_step * TILE_K);
#endif
    UNROLL for (int i = 0; i < STAGES - 1; i++)
        copy_stage(ARGS, first_stage + i * STAGE_BYTES, work, work.first_step + i);
    wait_copies(STAGES - 2);
    barrier(CLK_LOCAL_MEM_FENCE);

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
}
