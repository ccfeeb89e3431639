// The main loop of decode.cl in which each warp loads its own tokens, straight to registers.

#define SLICE_BYTES 1

INLINE uint4 load_tokens(PARAMS, int b, int m, int k) {
    if (K % STEP == 0 || k + 8 <= K) return as_uint4(src_get8(b, m, k));
    if (K % 8 == 0) return 0;
#define TAIL(i) (k + i < K ? src_get(src_offset(b, m, k + i)) : (ushort)0)
    return as_uint4((ushort8)(TAIL(0), TAIL(1), TAIL(2), TAIL(3), TAIL(4), TAIL(5), TAIL(6), TAIL(7)));
}

INLINE void load_operands(PARAMS, Step* step, uint4 tokens[UNITS][FRAGMENTS], Work work, uint index) {
    const int g = get_local_id(0) % 32 / 4, k = index * STEP + get_local_id(0) % 4 * 8;
    load_step(ARGS, step, work, index);
    UNROLL for (int u = 0; u < UNITS; u++)
        UNROLL for (int o = 0; o < FRAGMENTS; o++)
            tokens[u][o] = load_tokens(ARGS, work.b, min(work.m + 8 * o + g, M - 1), k + 32 * u);
}

// The loads close the loop. At its top, the compiler would move each down to its use, and they would
// wait for memory one after another.
INLINE void mainloop(PARAMS, float sums[FRAGMENTS][8], Work work, local uchar* unused) {
    Step step;
    uint4 tokens[UNITS][FRAGMENTS];
    if (STEPS / SPLITS < SLICES && work.first >= work.end) return;
    load_operands(ARGS, &step, tokens, work, work.first);
    uint index = work.first;
    NO_UNROLL do {
        multiply_step(&step, tokens, sums);
        index += SLICES;
        if (opaque(index) < work.end) load_operands(ARGS, &step, tokens, work, index);
    } while (index < work.end);
}
