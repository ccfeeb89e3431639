// The main loop of decode.cl in which each warp loads its own tokens, straight to registers.

#define SLICE_BYTES 1

// The loads close the loop. At its top, the compiler would move each down to its use, and they would
// wait for memory one after another.
INLINE void mainloop(PARAMS, float sums[FRAGMENTS][8], Work work, local uchar* unused) {
    Step step;
    uint4 tokens[UNITS][FRAGMENTS];
    if (STEPS / SPLITS < SLICES && work.first >= work.end) return;
    load_operands(ARGS, &step, tokens, work, work.first);
    uint index = work.first;
    NO_UNROLL do {
        multiply_step(&step, work, tokens, sums);
        index += SLICES;
        if (opaque(index) < work.end) load_operands(ARGS, &step, tokens, work, index);
    } while (index < work.end);
}
