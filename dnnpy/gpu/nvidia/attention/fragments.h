// The softmax and the stores of 16 rows, on the accumulators of mma.sync or wgmma.
//
// A lane holds two rows, lane / 4 and lane / 4 + 8, for h = 0 and 1. Element 4j + 2h + e of its scores
// or sums is column 8j + 2 (lane % 4) + e of row h. So a row's softmax never leaves one quad of lanes,
// and the scores already have the layout of the next product's A operand.

#include "_codegen/include/attention/combine.h"
#include "gpu/nvidia/attention/instructions.h"

// With RAW_SCORES the dot products stand for the scores, and SCALE joins the exponent's factor.
#define SCORE_UNIT (RAW_SCORES ? SCALE : 1.0f)
#define exp_of_score(x) fast_exp2((x) * (SCORE_UNIT * M_LOG2E_F))

#define FOR_OWN_ROWS(h) UNROLL for (int h = 0; h < 2; h++)
#define FOR_OWN_COLUMNS(width, j, e) UNROLL for (int j = 0; j < (width) / 8; j++) UNROLL for (int e = 0; e < 2; e++)
#define own(array, j, h, e) (array)[4 * (j) + 2 * (h) + (e)]

// From dot products with the keys from `first` on to scores, for the tile's rows from `top` on.
INLINE void mask_scores(PARAMS, float* scores, Tile tile, int top, idx first) {
    if (!RAW_SCORES) UNROLL for (int i = 0; i < TILE_KEYS / 2; i++) scores[i] = score_of(scores[i]);
    if (is_unmasked(tile, first)) return;
    const int lane = fresh_thread() % 32;
    FOR_OWN_ROWS(h) {
        const Row row = row_of(tile, top + 8 * h + lane / 4);
        const idx key = first + lane % 4 * 2, low = row.keys.first - key, high = row.keys.end - key;
        FOR_OWN_COLUMNS(TILE_KEYS, j, e) {
#if HAS_mask
            const float bias = bias_of(ARGS, row, key + 8 * j + e);
            own(scores, j, h, e) = with_bias(own(scores, j, h, e), bias);
#elif defined(WINDOW)
            if (8 * j + e < low || 8 * j + e >= high) own(scores, j, h, e) = -INFINITY;
#else
            if (8 * j + e >= high) own(scores, j, h, e) = -INFINITY;
#endif
        }
    }
}

// From scores to weights. Each lane sums those of its own keys. The rows' sums must shrink by `factors`.
INLINE void weigh_scores(float* scores, Softmax softmax[2], float factors[2]) {
    FOR_OWN_ROWS(h) {
        float largest = softmax[h].max;
        FOR_OWN_COLUMNS(TILE_KEYS, j, e) largest = fmax(largest, own(scores, j, h, e));
        largest = fmax(largest, shuffle_xor(largest, 1));
        largest = fmax(largest, shuffle_xor(largest, 2));
        const float shift = shift_of(largest);
        factors[h] = exp_of_score(softmax[h].max - shift);
        softmax[h].max = largest;
        softmax[h].sum *= factors[h];
        FOR_OWN_COLUMNS(TILE_KEYS, j, e)
            softmax[h].sum += own(scores, j, h, e) = exp_of_score(own(scores, j, h, e) - shift);
    }
}

INLINE void rescale_sums(float* sums, const float factors[2]) {
    FOR_OWN_ROWS(h) FOR_OWN_COLUMNS(VALUE_SIZE, j, e) own(sums, j, h, e) *= factors[h];
}

// The A operand for keys 16i to 16i + 15.
INLINE uint4 weight_fragment(const float* weights, int i) {
    const float* w = weights + 8 * i;
    return (uint4)(make_pair(w[0], w[1]), make_pair(w[2], w[3]), make_pair(w[4], w[5]), make_pair(w[6], w[7]));
}

// Lane t of a quad gives pair t of four blocks of 8 columns, and gets all of block t.
INLINE float8 transposed_in_quad(float2 pairs[4], uint lane) {
    UNROLL for (int distance = 1; distance <= 2; distance *= 2)
        UNROLL for (int i = 0; i < 4; i++)
            if (!(i & distance)) {
                const bool is_upper = lane & distance;
                const float2 low = pairs[i], high = pairs[i + distance], given = is_upper ? low : high;
                const float2 taken = (float2)(shuffle_xor(given.x, distance), shuffle_xor(given.y, distance));
                pairs[i] = is_upper ? taken : low;
                pairs[i + distance] = is_upper ? high : taken;
            }
    return (float8)(pairs[0], pairs[1], pairs[2], pairs[3]);
}

INLINE void store_rows(PARAMS, const float* sums, const Softmax softmax[2], Tile tile, int top) {
    const uint lane = get_local_id(0) % 32;
    FOR_OWN_ROWS(h) {
        Softmax whole = {softmax[h].max * SCORE_UNIT, softmax[h].sum};
        whole.sum += shuffle_xor(whole.sum, 1);
        whole.sum += shuffle_xor(whole.sum, 2);
        UNROLL for (int n = 0; n < VALUE_SIZE / 8; n += 4) {
            float2 pairs[4];
            UNROLL for (int i = 0; i < 4; i++) {
                const int j = (n + i) % (VALUE_SIZE / 8);  // Those past the last are not stored.
                pairs[i] = (float2)(own(sums, j, h, 0), own(sums, j, h, 1));
            }
            const Partial partial = {transposed_in_quad(pairs, lane), whole};
            store_split(ARGS, tile, top + 8 * h + lane / 4, 8 * (n + lane % 4), partial);
        }
    }
}
