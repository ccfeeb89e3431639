// The loader of decode.cl: one warp's weights for a step, straight to registers.
//
// They are packed (packed.h), or 16-bit floats with K innermost.

typedef struct {
    uint4 cells[UNITS][BLOCKS];
    Quads quads[SCALE_GROUPS];
} Step;

INLINE void load_step(PARAMS, Step* step, Work work, uint index) {
    const int lane = get_local_id(0) % 32, k0 = index * STEP, n = work.n + lane / 4 * 4;
#if weights_bits < 16
    global const uint4* cells = (global const uint4*)weights_ptr + lane
        + weights_offset(work.b, 0, 0) / (128 / weights_bits)
        + (long)((uint)work.n / 32) * CEIL_DIV(K, 32) * (32 * BLOCKS) + (long)index * (UNITS * 32 * BLOCKS);
#endif
    UNROLL for (int u = 0; u < UNITS; u++) {
        UNROLL for (int i = 0; i < BLOCKS; i++) {
#if weights_bits < 16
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
    UNROLL for (int p = 0; p < SCALE_GROUPS; p++) {
        const int k = K % STEP ? min(k0 + p * GROUP_K, K - 1) : k0 + p * GROUP_K;
        step->quads[p] = load_quads(ARGS, work.b, k, n);
    }
}
