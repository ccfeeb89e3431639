// One warp's step of decode.cl: UNITS units of a strip, times 8 x FRAGMENTS tokens.
//
// GROUP_UNITS units share a scale and a zero point. Their sum is taken in f32 over exact integers,
// and scaled after.

// A zero point that is not folded is multiplied by the sum of the activations.
#define SUMS_TOKENS (HAS_weights_zero_points && !FOLDS_ZERO)

// The A operand for columns 2 * tile and 2 * tile + 1 of a lane, and words 2 * step, 2 * step + 1.
INLINE uint4 fragment(const uint4 cells[BLOCKS], const uint bias[4], int tile, int step) {
    const int r = 2 * tile;
#if weights_bits < 16
    const uint2 first = step ? cells[0].hi : cells[0].lo;
    const uint2 last = step ? cells[BLOCKS - 1].hi : cells[BLOCKS - 1].lo;
    return (uint4)(unpack(first.x, last.x, r, bias[r]), unpack(first.x, last.x, r + 1, bias[r + 1]),
                   unpack(first.y, last.y, r, bias[r]), unpack(first.y, last.y, r + 1, bias[r + 1]));
#else
    const uint2 even = step ? cells[r].hi : cells[r].lo, odd = step ? cells[r + 1].hi : cells[r + 1].lo;
    return (uint4)(even.x, odd.x, even.y, odd.y);
#endif
}

// sums[fragment][2r + e] belongs to column 4g + r and token 2t + e.
INLINE void multiply_step(const Step* step, const uint4 tokens[UNITS][FRAGMENTS], float sums[FRAGMENTS][8]) {
    UNROLL for (int p = 0; p < SCALE_GROUPS; p++) {
        float token_sums[FRAGMENTS][4] = {};
#if SUMS_TOKENS
        UNROLL for (int u = p * GROUP_UNITS; u < (p + 1) * GROUP_UNITS; u++)
            UNROLL for (int o = 0; o < FRAGMENTS; o++) {
                mma(token_sums[o], (uint4)PAIR_ONE, tokens[u][o].x, tokens[u][o].y);
                mma(token_sums[o], (uint4)PAIR_ONE, tokens[u][o].z, tokens[u][o].w);
            }
#endif
        uint bias[4] = {};
#if weights_bits < 16
        UNROLL for (int r = 0; r < 4; r++)
            bias[r] = zero_bias(FOLDS_ZERO ? weights_zero_points_of_quad(step->zeros[p], r) : 0, r);
#endif
        float group[FRAGMENTS][8] = {};
        UNROLL for (int u = p * GROUP_UNITS; u < (p + 1) * GROUP_UNITS; u++)
            UNROLL for (int i = 0; i < 4; i++) {
                const uint4 a = fragment(step->cells[u], bias, i % 2, i / 2);
                UNROLL for (int o = 0; o < FRAGMENTS; o++) {
                    const uint2 x = i / 2 ? tokens[u][o].hi : tokens[u][o].lo;
                    mma(group[o] + i % 2 * 4, a, x.x, x.y);
                }
            }
        UNROLL for (int o = 0; o < FRAGMENTS; o++)
            UNROLL for (int i = 0; i < 8; i++) {
                if (SUMS_TOKENS) {
                    const float zero = weights_zero_points_of_quad(step->zeros[p], i / 2);
                    group[o][i] -= zero * token_sums[o][i % 2];
                }
                sums[o][i] += group[o][i] * weights_scales_of_quad(step->scales[p], i / 2);
            }
    }
}
