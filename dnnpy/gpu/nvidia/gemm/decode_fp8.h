// The loader and the step of decode.cl for e4m3 tokens and weights, both with K innermost.
//
// A step is 64 rows, of which a lane loads 16. They are widened to f16, so the sums are f32's.

typedef struct {
    uint4 cells[4];
    Quads quads;
    float token_scales[FRAGMENTS][2];
} Step;

INLINE void load_operands(PARAMS, Step* step, uint4 tokens[UNITS][FRAGMENTS], Work work, uint index) {
    const int g = get_local_id(0) % 32 / 4, t = get_local_id(0) % 4;
    const int n = work.n + 4 * g, first = index * STEP, k = first + 16 * t;
    const bool exists = K % STEP == 0 || k < K;
    UNROLL for (int r = 0; r < 4; r++)
        step->cells[r] = exists ? load_streaming(weights_ptr + weights_offset(work.b, k, min(n + r, N - 1))) : (uint4)0;
    step->quads = load_quads(ARGS, work.b, first, n);
    UNROLL for (int o = 0; o < FRAGMENTS; o++) {
        const int m = work.m + 8 * o;
        tokens[0][o] = exists ? *(global const uint4*)(src_ptr + src_offset(work.b, min(m + g, M - 1), k)) : (uint4)0;
        UNROLL for (int e = 0; e < 2; e++)
            step->token_scales[o][e] = SCALES_SRC ? 1.0f : src_scales_load(work.b, min(m + 2 * t + e, M - 1), first);
    }
}

INLINE uint2 widened_word(uint4 cell, int i) {
    const uint word = i == 0 ? cell.x : i == 1 ? cell.y : i == 2 ? cell.z : cell.w;
    return (uint2)(widen_e4m3(word), widen_e4m3(word >> 16));
}

INLINE void multiply_step(const Step* step, Work work, const uint4 tokens[UNITS][FRAGMENTS], float sums[FRAGMENTS][8]) {
    float group[FRAGMENTS][8] = {};
    UNROLL for (int i = 0; i < 4; i++)
        UNROLL for (int r = 0; r < 4; r += 2) {
            const uint2 even = widened_word(step->cells[r], i), odd = widened_word(step->cells[r + 1], i);
            UNROLL for (int o = 0; o < FRAGMENTS; o++) {
                const uint2 x = widened_word(tokens[0][o], i);
                mma(group[o] + 2 * r, (uint4)(even.x, odd.x, even.y, odd.y), x.x, x.y);
            }
        }
    UNROLL for (int o = 0; o < FRAGMENTS; o++)
        UNROLL for (int i = 0; i < 8; i++)
            sums[o][i] += group[o][i] * step->token_scales[o][i % 2] * scale_of(step->quads, i / 2);
}
