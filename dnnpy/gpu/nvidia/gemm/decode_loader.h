// The loader of decode.cl: one warp's weights for a step, straight to registers.
//
// They are packed (packed.h), or 16-bit floats with K innermost.
//
//   SCALES_IN_PAIRS   groups are half a unit, so a lane loads only those that its own 8 rows lie in
//   SUPERS_LAST       super scales and super mins are the same for the whole step
//   SHARES_QUADS      a step has four groups, and each of the four lanes that have the same columns decodes one

#define SHARES_QUADS (SCALE_GROUPS == 4 && !SCALES_IN_PAIRS && !BYTE_TOKENS)
#define STEP_QUADS (SCALES_IN_PAIRS ? UNITS : SHARES_QUADS ? 1 : SCALE_GROUPS)
#define quads_row(p) \
    (SCALES_IN_PAIRS ? 32 * (p) + get_local_id(0) / 2 % 2 * 16 : (SHARES_QUADS ? get_local_id(0) % 4 : (p)) * GROUP_K)

typedef struct {
    uint4 cells[UNITS][BLOCKS];
    Quads quads[STEP_QUADS];
#if BYTE_TOKENS
    float token_scales[SCALE_GROUPS][FRAGMENTS][2];
#endif
} Step;

INLINE void share_supers(Step* step) {
    UNROLL for (int p = 1; p < STEP_QUADS * SUPERS_LAST; p++) {
        step->quads[p].super_scales = step->quads[0].super_scales;
        step->quads[p].super_mins = step->quads[0].super_mins;
    }
}

INLINE void load_step(PARAMS, Step* step, Work work, uint index) {
    const int lane = get_local_id(0) % 32, k0 = index * STEP, n = work.n + lane / 4 * 4;
#if PACKED
    global const uint4* cells = (global const uint4*)weights_ptr + lane
        + weights_offset(work.b, 0, 0) / (128 / weights_bits)
        + (long)((uint)work.n / 32) * CEIL_DIV(K, 32) * (32 * BLOCKS) + (long)index * (UNITS * 32 * BLOCKS);
#endif
    UNROLL for (int u = 0; u < UNITS; u++) {
        UNROLL for (int i = 0; i < BLOCKS; i++) {
#if PACKED
            const bool exists = K % STEP == 0 || k0 + 32 * u < K;
            global const void* from = cells + (u * BLOCKS + i) * 32;
#else
            const int k = k0 + 32 * u + lane % 4 * 8;
            const bool exists = K % STEP == 0 || k < K;
            global const void* from = weights_ptr + weights_offset(work.b, k, min(n + i, N - 1));
#endif
            step->cells[u][i] = exists ? load_streaming(from) : (uint4)0;
        }
    }
    UNROLL for (int p = 0; p < STEP_QUADS; p++) {
        const int row = k0 + quads_row(p), k = K % STEP ? min(row, K - 1) : row;
        step->quads[p] = load_quads(ARGS, work.b, k, n);
#if BYTE_TOKENS
        UNROLL for (int i = 0; i < 2 * FRAGMENTS; i++)
            step->token_scales[p][i / 2][i % 2] = token_scale(work.b, work.m + i / 2 * 8 + lane % 4 * 2 + i % 2, k);
#endif
    }
    share_supers(step);
}

#if BYTE_TOKENS
#define as_tokens(eight) (uint4)(as_uint2(eight), 0, 0)
#else
#define as_tokens as_uint4
#endif

INLINE uint4 load_tokens(PARAMS, int b, int m, int k) {
    if (K % STEP == 0 || k + 8 <= K) return as_tokens(src_get8(b, m, k));
    if (K % 8 == 0) return 0;
#define TAIL(i) (k + i < K ? src_get(src_offset(b, m, k + i)) : (src_t)0)
    return as_tokens((src_t8)(TAIL(0), TAIL(1), TAIL(2), TAIL(3), TAIL(4), TAIL(5), TAIL(6), TAIL(7)));
}

INLINE void load_operands(PARAMS, Step* step, uint4 tokens[UNITS][FRAGMENTS], Work work, uint index) {
    const int g = get_local_id(0) % 32 / 4, k = index * STEP + get_local_id(0) % 4 * 8;
    load_step(ARGS, step, work, index);
    UNROLL for (int u = 0; u < UNITS; u++)
        UNROLL for (int o = 0; o < FRAGMENTS; o++)
            tokens[u][o] = load_tokens(ARGS, work.b, min(work.m + 8 * o + g, M - 1), k + 32 * u);
}
