// One warp's step of decode.cl: UNITS units of a strip, times 8 x FRAGMENTS tokens.
//
// GROUP_K rows share their parameters. Their sum is taken in f32 over exact integers, and scaled after.
// sums[fragment][2r + e] belongs to column 4g + r and token 2t + e.

// A min, and a zero point that is not folded, are multiplied by the sum of the activations.
#define LEAVES_ZERO (HAS_weights_zero_points && !FOLDS_ZERO)
#define SUMS_TOKENS (LEAVES_ZERO || weights_mins_quad_words)
#define EACH_UNIT_OF_GROUP(p) UNROLL for (int u = p * GROUP_K / 32; u < CEIL_DIV((p + 1) * GROUP_K, 32); u++)

#if BYTE_TOKENS
INLINE void multiply_step(const Step* step, Work work, const uint4 tokens[UNITS][FRAGMENTS], float sums[FRAGMENTS][8]) {
    UNROLL for (int p = 0; p < SCALE_GROUPS; p++) {
        const Quads quads = step->quads[p];
        int group[FRAGMENTS][8] = {};
        EACH_UNIT_OF_GROUP(p)
            UNROLL for (int pair = 0; pair < 2; pair++) {
                const uint2 bias = (uint2)(byte_bias(zero_of(quads, 2 * pair)), byte_bias(zero_of(quads, 2 * pair + 1)));
                const uint4 a = byte_fragment(step->cells[u][0], pair, bias);
                UNROLL for (int o = 0; o < FRAGMENTS; o++) mma(group[o] + 4 * pair, a, tokens[u][o].x, tokens[u][o].y);
            }
        UNROLL for (int o = 0; o < FRAGMENTS; o++)
            UNROLL for (int i = 0; i < 8; i++)
                sums[o][i] += group[o][i] * step->token_scales[p][o][i % 2] * byte_scale(scale_of(quads, i / 2));
    }
}
#else
// The A operand for columns 2 * tile and 2 * tile + 1 of a lane, and words 2 * step, 2 * step + 1.
INLINE uint4 fragment(const uint4 cells[BLOCKS], const uint bias[4], int tile, int step) {
    const int r = 2 * tile;
#if PACKED
    const uint2 first = step ? cells[0].hi : cells[0].lo;
    const uint2 last = step ? cells[BLOCKS - 1].hi : cells[BLOCKS - 1].lo;
    return (uint4)(weight_pair(first.x, last.x, r, bias[r]), weight_pair(first.x, last.x, r + 1, bias[r + 1]),
                   weight_pair(first.y, last.y, r, bias[r]), weight_pair(first.y, last.y, r + 1, bias[r + 1]));
#else
    const uint2 even = step ? cells[r].hi : cells[r].lo, odd = step ? cells[r + 1].hi : cells[r + 1].lo;
    return (uint4)(even.x, odd.x, even.y, odd.y);
#endif
}

#if SCALES_IN_PAIRS
// A weight times its scale is exact in 16 bits, and so is a min. Only the supers scale the sums.
#define pair_of(name, quads, r) make_pair(of_quads(name, quads, r), of_quads(name, quads, r))
#define nibble_pair(word, r) pair_add(biased_nibbles(permute(word, 0, 0x1010), r), NIBBLE_BIAS ^ TWICE(0x8000))
#if weights_mins_in_nibbles
#define min_pair(quads, r) nibble_pair((quads).mins.x, r)
#else
#define min_pair(quads, r) pair_of(mins, quads, r)
#endif

#if weights_type == TYPE_u4
#define SHORTFALL 1.0f
#if weights_scales_in_nibbles
#define scale_pair(quads, r) nibble_pair((quads).scales.x, r)
#else
#define scale_pair(quads, r) pair_of(scales, quads, r)
#endif
#define scaled_pair(word, r, scale) pair_fma(biased_nibbles(word, r), scale, pair_mul(scale, NIBBLE_BIAS ^ TWICE(0x8000)))
#else
// The scale makes up for as much of `shrunken_fp4` as cannot overflow it, and the super scale for the rest.
#define SHORTFALL (IS_BF16 ? 0x1p8f : 0x1p7f)
#define scale_pair(quads, r) pair_mul(pair_of(scales, quads, r), TWICE(IS_BF16 ? 0x7a80 : 0x5800))
#define scaled_pair(word, r, scale) pair_mul(shrunken_fp4(word, r), scale)
#endif

INLINE void multiply_step(const Step* step, Work work, const uint4 tokens[UNITS][FRAGMENTS], float sums[FRAGMENTS][8]) {
    float scaled[FRAGMENTS][8] = {}, mins[FRAGMENTS][8] = {};
    UNROLL for (int u = 0; u < UNITS; u++)
        UNROLL for (int i = 0; i < 4; i++) {
            const int r = i % 2 * 2;
            const uint2 words = i / 2 ? step->cells[u][0].hi : step->cells[u][0].lo;
            const uint2 scale = (uint2)(scale_pair(step->quads[u], r), scale_pair(step->quads[u], r + 1));
            const uint2 minimum = (uint2)(min_pair(step->quads[u], r), min_pair(step->quads[u], r + 1));
            const uint4 a = (uint4)(scaled_pair(words.x, r, scale.x), scaled_pair(words.x, r + 1, scale.y),
                                    scaled_pair(words.y, r, scale.x), scaled_pair(words.y, r + 1, scale.y));
            UNROLL for (int o = 0; o < FRAGMENTS; o++) {
                const uint2 x = i / 2 ? tokens[u][o].hi : tokens[u][o].lo;
                mma(scaled[o] + 2 * r, a, x.x, x.y);
                if (weights_mins_quad_words) mma(mins[o] + 2 * r, minimum.xyxy, x.x, x.y);
            }
        }
    UNROLL for (int o = 0; o < FRAGMENTS; o++)
        UNROLL for (int i = 0; i < 8; i++) {
            sums[o][i] += scaled[o][i] * (SHORTFALL * of_quads(super_scales, step->quads[0], i / 2));
            if (weights_mins_quad_words) sums[o][i] += mins[o][i] * of_quads(super_mins, step->quads[0], i / 2);
        }
}
#else
#define of_group(x, p) (SHARES_QUADS ? from_lane_of_four(as_uint(x), p) : as_uint(x))

// Each product mixes all of a unit's rows. For a group of 16, the lanes with the other 16 give zeros.
#define tokens_of_group(tokens, p) (GROUP_K > 16 || get_local_id(0) / 2 % 2 == p % 2 ? tokens : (uint4)0)

INLINE void multiply_step(const Step* step, Work work, const uint4 tokens[UNITS][FRAGMENTS], float sums[FRAGMENTS][8]) {
    UNROLL for (int p = 0; p < SCALE_GROUPS; p++) {
        float token_sums[FRAGMENTS][4] = {};
        const Quads quads = step->quads[SHARES_QUADS ? 0 : p];
        float scales[4], zeros[4], mins[4];
        UNROLL for (int r = 0; r < 4; r++) {
            scales[r] = as_float(of_group(scale_of(quads, r), p));
            if (LEAVES_ZERO) zeros[r] = as_float(of_group((float)zero_of(quads, r), p));
            if (weights_mins_quad_words) mins[r] = as_float(of_group(min_of(quads, r), p));
        }
#if SUMS_TOKENS
        EACH_UNIT_OF_GROUP(p)
            UNROLL for (int o = 0; o < FRAGMENTS; o++) {
                const uint4 x = tokens_of_group(tokens[u][o], p);
                mma(token_sums[o], (uint4)PAIR_ONE, x.x, x.y);
                mma(token_sums[o], (uint4)PAIR_ONE, x.z, x.w);
            }
#endif
        uint bias[4] = {};
#if PACKED
        UNROLL for (int r = 0; r < 4; r++)
            bias[r] = PAIR_TABLE ? work.table : FOLDS_ZERO ? of_group(zero_bias(zero_of(quads, r), r), p) : zero_bias(0, r);
#endif
        float group[FRAGMENTS][8] = {};
        EACH_UNIT_OF_GROUP(p)
            UNROLL for (int i = 0; i < 4; i++) {
                const uint4 a = fragment(step->cells[u], bias, i % 2, i / 2);
                UNROLL for (int o = 0; o < FRAGMENTS; o++) {
                    const uint4 own = tokens_of_group(tokens[u][o], p);
                    const uint2 x = i / 2 ? own.hi : own.lo;
                    mma(group[o] + i % 2 * 4, a, x.x, x.y);
                }
            }
        UNROLL for (int o = 0; o < FRAGMENTS; o++)
            UNROLL for (int i = 0; i < 8; i++) {
                if (LEAVES_ZERO) group[o][i] -= zeros[i / 2] * token_sums[o][i % 2];
                sums[o][i] += group[o][i] * scales[i / 2];
                if (weights_mins_quad_words) sums[o][i] += mins[i / 2] * token_sums[o][i % 2];
            }
    }
}
#endif
#endif
