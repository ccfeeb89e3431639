// The main loop of mma.cl: from stages in shared memory, through fragments, to a warp's sums.

// One slice of 16 rows or columns from `first`: the first and last 8 of them over the slice's first
// 16 bytes, and then over its last. `pairs_lines` swaps the middle two, as a B operand wants them.
INLINE uint4 load_sixteen(uint operand, bool transposed, int tile, int first, int slice, bool pairs_lines) {
    const uint lane = get_local_id(0) % 32;
    const uint later_lines = lane / (pairs_lines ? 16 : 8) % 2, later_k = lane / (pairs_lines ? 8 : 16) % 2;
    if (transposed) {
        const uint panel_width = min(tile * 2, 128), byte = first * 2;
        const uint own = swizzled((later_k * 8 + lane % 8) * panel_width + 16 * later_lines) ^ byte % panel_width;
        return load_matrices_transposed(operand + own + (byte / panel_width * TILE_K + slice * 16) * panel_width);
    }
    // 16 lines are whole periods of the swizzle. Kept outside it, they let all loads share an address.
    const uint own = swizzled((8 * later_lines + lane % 8) * K_BYTES + later_k * 16) ^ slice * 32;
    const uint4 words = load_matrices(operand + own + first * K_BYTES);
    if (ELEMENT_BYTES < 4) return words;
    return (uint4)(round_tf32(words.x), round_tf32(words.y), round_tf32(words.z), round_tf32(words.w));
}

// `high` are the A operands of mma.sync, and each of `wide` is two B operands.
#define SLICE_K (32 / ELEMENT_BYTES)
#define HIGH ((PACKED ? WARP_N : WARP_M) / 16)
#define WIDE ((PACKED ? WARP_M : WARP_N) / 16)
typedef struct {
    uint4 high[HIGH], wide[WIDE];
    uint4 scales;  // With BYTE_TOKENS.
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
    if (slice * SLICE_K % GROUP_K == 0) {
#define INNER_SCALE(r) (SUPER_SCALES_SUMS ? of_quads(scales, p->next, r) : scale_of(p->next, r))
#define WORDS(r) column_words(INNER_SCALE(r), zero_of(p->next, r), min_of(p->next, r), r)
        const uint8 words = (uint8)(WORDS(0), WORDS(1), WORDS(2), WORDS(3));
        p->ready = (uint8)(words.even, words.odd);
        request_parameters(ARGS, p, work, step * TILE_K + slice * SLICE_K + GROUP_K);
    }
    Fragments f;
    const uint8 words = load_unit(stage + A_BYTES, get_local_id(0) / 32, slice * SLICE_K / 32);
    f.scales = p->ready.lo;
    UNROLL for (int j = 0; j < WIDE; j++) f.wide[j] = load_sixteen(stage, false, TILE_M, 16 * j, slice, true);
    UNROLL for (int i = 0; i < HIGH; i++) f.high[i] = dequantize(words, p->ready, i, slice % 2);
    return f;
}
#else
typedef char Parameters;

INLINE Fragments load_fragments(PARAMS, uint stage, Parameters* p, Work work, int step, int slice) {
    const int m = corner_of((uint)get_local_id(0) / 32).x, n = corner_of((uint)get_local_id(0) / 32).y;
    Fragments f;
    UNROLL for (int i = 0; i < HIGH; i++) f.high[i] = load_sixteen(stage, A_TRANSPOSED, TILE_M, m + 16 * i, slice, false);
    UNROLL for (int j = 0; j < WIDE; j++) f.wide[j] = load_sixteen(stage + A_BYTES, B_TRANSPOSED, TILE_N, n + 16 * j, slice, true);
    return f;
}
#endif

INLINE void multiply(product_t* sums, const Fragments* f) {
    UNROLL for (int j = 0; j < WIDE; j++)
        UNROLL for (int i = 0; i < HIGH; i++) {
            mma(sums + (i * WIDE + j) * 8, f->high[i], f->wide[j].x, f->wide[j].y);
            mma(sums + (i * WIDE + j) * 8 + 4, f->high[i], f->wide[j].z, f->wide[j].w);
        }
}

INLINE void mainloop(PARAMS, sum_t* sums, uint first_stage, Work work) {
    const uint last_stage = first_stage + (STAGES - 1) * STAGE_BYTES;
    const Rows rows = find_rows(ARGS, work);
    Parameters parameters;
#if PACKED
    request_parameters(ARGS, &parameters, work, work.first_step * TILE_K);
#endif
    // All stages but the last, and that one's first part.
    Copies copies[(STAGES - 1) * SLICES + 1];
#define EACH_FIRST_PART UNROLL for (int i = 0; i <= (STAGES - 1) * SLICES; i++)
    EACH_FIRST_PART {
        copies[i] = start_copies(ARGS, first_stage + i / SLICES * STAGE_BYTES, &rows, work, work.first_step + i / SLICES, i % SLICES);
        if (!VIA_REGISTERS) finish_copies(copies + i, i % SLICES);
    }
    EACH_FIRST_PART if (VIA_REGISTERS) finish_copies(copies + i, i % SLICES);
    await_stage();

    uint stage = first_stage, free_stage = last_stage;
    product_t products[HIGH * WIDE * 8] = {};
    Fragments next = load_fragments(ARGS, stage, &parameters, work, work.first_step, 0);
    NO_UNROLL for (int step = work.first_step; step < work.end_step; step++) {
        UNROLL for (int slice = 1; slice <= SLICES; slice++) {
            if (slice == SLICES) {
                await_stage();
                free_stage = stage;
                stage = stage == last_stage ? first_stage : stage + STAGE_BYTES;
            }
            const Fragments present = next;
            next = load_fragments(ARGS, stage, &parameters, work, step + slice / SLICES, slice % SLICES);
            copies[0] = start_copies(ARGS, free_stage, &rows, work, step + slice / SLICES + STAGES - 1, slice % SLICES);
#if BYTE_TOKENS
            multiply(products, &present);
            if (slice * SLICE_K % GROUP_K == 0) {
                add_group(ARGS, sums, products, present.scales, work, step * TILE_K + slice * SLICE_K - GROUP_K, 0, TILE_M);
                UNROLL for (int i = 0; i < HIGH * WIDE * 8; i++) products[i] = 0;
            }
#else
            multiply(sums, &present);
#endif
            finish_copies(copies, slice % SLICES);
        }
    }
}
