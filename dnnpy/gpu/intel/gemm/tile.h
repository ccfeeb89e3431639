// The tile that one sub-group of an Intel gemm sums: ROWS rows by PANEL columns.
//
//               src: LANES of K             weights: a word row, PER_WORD of K
//              +---------------+           +----------------+----------------+
//    ROWS rows | lane l holds  |     x     | lane l: col l  | col l + LANES  |
//              | k + l of each |           +----------------+----------------+
//              +---------------+
//
// Each k is broadcast from its lane, and multiplies the two columns that every lane holds.
// Rows, columns and k beyond the tensors read the last one that exists, and are never stored.
//
// SRC_BLOCKS   rows of src are aligned runs, which block reads can fetch
// PACKED       weights lie as word rows: PANEL words, each with PER_WORD neighbours along K
// FINE_GROUPS  the weights' parameters may change between any two k
// SCALING      when the weights' scale is applied: AT_END, PER_K_GROUP or PER_WEIGHT

#include "_codegen/include/row_tiles.h"
#include "gpu/intel/subgroups.h"

#define PANEL (2 * LANES)
#define PER_WORD (32 / weights_bits)
// Intel's compiler caps what a pragma unrolls, and a broadcast is free only from a constant lane.
#define FOR_FOUR(first, step) step(first); step(first + 1); step(first + 2); step(first + 3)
#define FOR_EACH_LANE(step) FOR_FOUR(0, step); FOR_FOUR(4, step); FOR_FOUR(8, step); FOR_FOUR(12, step)

#if SUMS_INTEGERS
typedef int operand;
typedef int2 operand2;
#define OPERAND(tensor, b, i, j) tensor##_load_int(b, i, j)
#else
typedef float operand;
typedef float2 operand2;
#define OPERAND(tensor, b, i, j) tensor##_load(b, i, j)
#endif

#if src_bits == 32
#define as_src(bits) as_float(bits)
#else
#define as_src(bits) ((src_t)(bits))
#endif
#if weights_bits == 32
#define code_of(word, i) as_float(word)
#define bits_of(code) as_uint(code)
#else
#define CODE_MASK ((1u << weights_bits) - 1)
#define bits_of(code) ((uint)(code) & CODE_MASK)
#if weights_bits == 4  // Kept wide, since byte arithmetic costs extra moves.
#define code_of(word, i) ((word) >> (i) * 4 & CODE_MASK)
#else
#define code_of(word, i) ((weights_t)((word) >> (i) * weights_bits))
#endif
#endif

typedef struct { idx b, m, n; } Corner;
typedef struct { operand2 zero; float2 scale; } Group;

#define ROW(at, r) min(at.m + (r), M - 1)
#define LEFT(at) min(at.n + LANE, (idx)N - 1)
#define RIGHT(at) min(at.n + LANES + LANE, (idx)N - 1)

// Gives each lane element k + LANE of every row, or 0 beyond K.
INLINE void load_rows(PARAMS, Corner at, idx k, operand* rows) {
    const bool is_whole = K % LANES == 0 || k + LANES <= K;
    const idx own = K % LANES == 0 ? k + LANE : min(k + LANE, (idx)K - 1);
    src_t raw[ROWS];
#if SRC_BLOCKS
    if (is_whole) {
        UNROLLED for (int r = 0; r < ROWS; r++)
            raw[r] = as_src(block_read(src_bits, , src_ptr + src_offset(at.b, ROW(at, r), k)));
    } else
#endif
    {
        UNROLLED for (int r = 0; r < ROWS; r++) raw[r] = src_get(src_offset(at.b, ROW(at, r), own));
    }
    UNROLLED for (int r = 0; r < ROWS; r++) {
        const idx m = ROW(at, r);
        operand value = (operand)src_decode(raw[r]) - OPERAND(src_zero_points, at.b, m, own);
#if !SUMS_INTEGERS
        value *= src_scales_load(at.b, m, own);
#endif
        rows[r] = is_whole || k + LANE < K ? value : 0;
    }
}

// The word row that starts at k, a multiple of PER_WORD. Codes beyond K are 0. There is no branch
// here: one would let the compiler put off the products, and spill the decoded weights.
INLINE uint2 load_words(PARAMS, Corner at, idx k) {
#if PACKED
    const idx last = K % LANES == 0 ? k : (K - 1) / PER_WORD * PER_WORD;
    const long offset = weights_offset(at.b, min(k, last), at.n);
    const uint2 words = block_read(32, 2, weights_ptr + (weights_bits == 4 ? offset >> 1 : offset));
    return words & -(uint)(k <= last);
#else
    uint2 words = 0;
    UNROLLED for (int i = 0; i < PER_WORD; i++) {
        const idx row = min(k + i, (idx)K - 1);
        const uint2 codes = (uint2)(bits_of(weights_get(weights_offset(at.b, row, LEFT(at)))),
                                    bits_of(weights_get(weights_offset(at.b, row, RIGHT(at)))));
        words |= (codes & -(uint)(row == k + i)) << i * weights_bits;
    }
    return words;
#endif
}

INLINE Group load_group(PARAMS, Corner at, idx k) {
    k = min(k, (idx)K - 1);
    return (Group){
        (operand2)(OPERAND(weights_zero_points, at.b, k, LEFT(at)),
                OPERAND(weights_zero_points, at.b, k, RIGHT(at))),
        (float2)(weights_scales_load(at.b, k, LEFT(at)), weights_scales_load(at.b, k, RIGHT(at))),
    };
}

// The lane's two weights at k + i. Call it for i = 0, 1, ... with the same `words` and `group`.
INLINE operand2 next_weights(PARAMS, Corner at, idx k, int i, uint2* words, Group* group) {
    if (i % PER_WORD == 0) *words = load_words(ARGS, at, k + i);
    if (FINE_GROUPS) *group = load_group(ARGS, at, k + i);
    const operand2 pair = (operand2)((operand)weights_decode(code_of(words->x, i % PER_WORD)),
                               (operand)weights_decode(code_of(words->y, i % PER_WORD)));
#if SCALING == PER_WEIGHT
    return (pair - group->zero) * group->scale;
#else
    return pair - group->zero;
#endif
}

INLINE void clear(operand2* sums) {
    UNROLLED for (int r = 0; r < ROWS; r++) sums[r] = 0;
}

INLINE void accumulate(operand2* sums, const operand* rows, int lane, operand2 weights) {
    UNROLLED for (int r = 0; r < ROWS; r++) sums[r] += sub_group_broadcast(rows[r], lane) * weights;
}

// Floating src was scaled as it was loaded; integer src is scaled with its exact sum.
#define SCALED(sum, group, at, r, k) \
    (convert_float2(sum) * (group).scale * (SUMS_INTEGERS ? src_scales_load(at.b, ROW(at, r), k) : 1))

#if SCALING == PER_K_GROUP
typedef float2 total2;
#else
typedef operand2 total2;
#endif

#if EXACT_SUMS
#define STORE(x, b, m, n) dst_put(dst_offset(b, m, n), x)
#else
#define STORE store_result
#endif

INLINE void store_row(PARAMS, Corner at, int r, total2 total) {
#if SCALING == AT_END && !EXACT_SUMS
    const float2 pair = SCALED(total, load_group(ARGS, at, 0), at, r, 0);
#else
    const total2 pair = total;
#endif
    const idx n = at.n + LANE;
    if (N % PANEL == 0 || n < N) STORE(pair.x, at.b, at.m + r, n);
    if (N % PANEL == 0 || n + LANES < N) STORE(pair.y, at.b, at.m + r, n + LANES);
}

INLINE void store_tile(PARAMS, Corner at, total2* totals) {
    // The rows move up through totals[0], which keeps one copy of the epilogue and no indexing.
#pragma unroll 1
    for (int r = 0; r < min((idx)ROWS, M - at.m); r++) {
        store_row(ARGS, at, r, totals[0]);
        UNROLLED for (int next = 1; next < ROWS; next++) totals[next - 1] = totals[next];
    }
}
