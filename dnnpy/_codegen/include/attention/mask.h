// Which keys a query sees, and what becomes of its dot product with one.
//
//   key       0 1 2 3 4 5        CAUSAL, WINDOW = 3
//   query 0   . x x x . .        Its position is 3, or 0 with TOP_LEFT.
//   query 1   . . x x x .
//   query 2   . . . x x x

#include "_codegen/include/attention/sequence.h"

typedef struct { idx first, end; } KeyRange;

INLINE KeyRange visible_keys(Sequence sequence, idx query) {
    const idx position = TOP_LEFT ? query : query - sequence.queries + sequence.keys;
    KeyRange range = {0, CAUSAL ? CLAMPED_INDEX(position + 1, 0, sequence.keys) : sequence.keys};
#ifdef WINDOW
    if (position >= WINDOW) range.first = position - WINDOW + 1;
#endif
    return range;
}

// One query of one head.
typedef struct {
    idx sequence, batch, head, token;
    KeyRange keys;
} Row;

// The flat batch index that the accessors of query and dst take.
#define flat_head(row) ((row).batch * (KV_HEADS * GROUP) + (row).head)

// These two take scalars and vectors.
#ifdef SOFTCAP
#define score_of(dot) (SOFTCAP * tanh((dot) * SCALE * (1 / SOFTCAP)))
#else
#define score_of(dot) ((dot) * SCALE)
#endif
#define with_bias(score, bias) ((bias) == -INFINITY ? (bias) : (score) + (bias))

// What is added to a score: -inf for a key that the row does not see.
INLINE real bias_of(PARAMS, Row row, idx key) {
    if (key < row.keys.first || key >= row.keys.end) return -INFINITY;
#if HAS_mask
    const real bias = mask_decode(mask_get(mask_at(row.sequence, row.head, row.token, key)));
    return mask_type != TYPE_u8 ? bias : bias != 0 ? 0 : -INFINITY;
#else
    return 0;
#endif
}

INLINE real masked_score(PARAMS, Row row, idx key, real dot) {
    const real bias = bias_of(ARGS, row, key);
    return with_bias(score_of(dot), bias);
}
