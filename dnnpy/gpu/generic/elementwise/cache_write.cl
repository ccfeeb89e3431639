// Appends new tokens' keys and values to their caches. On the way it turns the keys, and the queries
// in place, by the rotary embedding. A work-item has one task of one token:
//
//   | query head 0 | .. | key head 0 | .. | value head 0 | .. |     a head: | pairs .. | other columns .. |
//
// A task is a run of WIDTH columns, 8 or 1, or the two runs of WIDTH pairs (rotation.h).

#if WIDTH == 8
typedef real8 Run;
#define load_run(t, b, i, j) t##_load8(b, i, j)
#define store_run(t, b, i, j, x) t##_put8(b, i, j, t##_encode8(x))
#define turn_runs turn8
INLINE real largest_lane(real8 x) {
    x.lo = fmax(x.lo, x.hi);
    return fmax(fmax(x.s0, x.s1), fmax(x.s2, x.s3));
}
#else
typedef real Run;
#define load_run(t, b, i, j) t##_load(b, i, j)
#define store_run(t, b, i, j, x) t##_put(t##_offset(b, i, j), t##_encode(x))
#define turn_runs turn
#define largest_lane(x) (x)
#endif

#ifdef HAS_cos
#include "gpu/generic/elementwise/rotation.h"
#define rotate_runs(left, right, position, pair) turn_runs(ARGS, left, right, position, pair)
#else
#define left_run(pair) 0
#define right_run(pair, width) 0
#define rotate_runs(left, right, position, pair)
#endif

typedef struct {
    idx b, row;      // in query, key and value
    long position;   // in its sequence; negative if it has none
    idx page, slot;  // in the caches; the page is negative if it has none
} Token;

INLINE Token find_token(PARAMS, idx b, idx row) {
    Token token = {b, row, -1, -1, 0};
    idx sequence = b, end = M;
#ifdef HAS_query_offsets
#define offset_of(s) query_offsets_get(query_offsets_offset(0, 0, s))
    if (SEQUENCES == 0) return token;
    for (idx beyond = SEQUENCES; beyond - sequence > 1;) {
        const idx middle = sequence + (beyond - sequence) / 2;
        if (offset_of(middle) <= row) sequence = middle;
        else beyond = middle;
    }
    end = offset_of(sequence + 1);
    if (row < offset_of(sequence) || row >= end) return token;
#endif
    token.position = (long)kv_lengths_get(kv_lengths_offset(0, 0, sequence)) - (end - row);
    if (token.position < 0 || token.position >= CAPACITY) return token;
#ifdef HAS_block_table
    const idx page = block_table_get(block_table_offset(0, sequence, (uint)token.position / PAGE_SIZE));
    token.page = page < PAGES ? page : -1;
    token.slot = (uint)token.position % PAGE_SIZE;
#else
    token.page = sequence, token.slot = token.position;
#endif
    return token;
}

typedef struct {
    Run left, right;
    idx left_at, right_at;  // The right one is negative if the task has one run.
} Runs;

// Declares `t_runs`, which reads the task at `column` of a head whose first `pairs` pairs turn.
#define RUNS_READER(t, heads, pairs)                                               \
    INLINE Runs t##_runs(PARAMS, Token token, idx head, idx column) {              \
        const idx b = token.b * heads + head;                                      \
        const bool turns = column < pairs;                                         \
        Runs runs = {0, 0, turns ? left_run(column) : column + pairs, -1};         \
        runs.left = load_run(t, b, token.row, runs.left_at);                       \
        if (turns) {                                                               \
            runs.right_at = right_run(column, WIDTH);                              \
            runs.right = load_run(t, b, token.row, runs.right_at);                 \
            rotate_runs(&runs.left, &runs.right, token.position, column);          \
        }                                                                          \
        return runs;                                                               \
    }

// fp8 would overflow to NaN or infinity. Unlike clamp, this keeps NaN.
INLINE Run saturated(Run x, real limit) { return x > limit ? (Run)limit : x < -limit ? (Run)-limit : x; }

// Each task of a head finds the scale anew: that is cheaper than a barrier, or another launch.
#define FIND_SCALE(t, columns)                                                           \
    Run most = 0;                                                                        \
    for (idx other = 0; other < (columns); other += WIDTH) {                             \
        const Runs theirs = t##_runs(ARGS, token, head, other);                          \
        most = fmax(most, fmax(fabs(theirs.left), fabs(theirs.right)));                  \
    }                                                                                    \
    const t##_scales_t scale = t##_scales_encode(fmax(largest_lane(most) / t##_LARGEST, REAL(1e-6))); \
    if (column == 0) t##_scales_put(t##_scales_offset(b, token.slot, 0), scale)
#define FOUND_SCALE(t, at) t##_scales_decode(scale)
#define GIVEN_SCALE(t, at) load_run(t##_scales, b, token.slot, at)
#define NO_SCALE(t, at) (real)1

// t_SCALE is one of those three.
#define STORE_RUN(t, x, at) \
    store_run(t##_cache, b, token.slot, at, saturated((x) / t##_SCALE(t, at), t##_IS_FP8 ? t##_LARGEST : INFINITY))

RUNS_READER(key, KV_HEADS, PAIRS)
RUNS_READER(value, KV_HEADS, 0)
#ifdef HAS_query
RUNS_READER(query, HEADS, PAIRS)
#endif

#define KEY_TASKS ((N - PAIRS) / WIDTH)
#define VALUE_TASKS (VALUE_SIZE / WIDTH)

kernel void cache_write(PARAMS) {
    const ulong index = get_global_id(0) / TASKS;
    if (index >= (ulong)TOKEN_BATCH * M) return;
    const idx batch = TOKEN_BATCH == 1 ? 0 : M == 1 ? index : index / M;
    const Token token = find_token(ARGS, batch, index - (ulong)batch * M);
    uidx task = get_global_id(0) % TASKS;
#ifdef HAS_query
    if (task < HEADS * KEY_TASKS) {
        const idx head = task / KEY_TASKS, b = token.b * HEADS + head;
        const Runs runs = query_runs(ARGS, token, head, task % KEY_TASKS * WIDTH);
        if (token.position < 0 || runs.right_at < 0) return;
        store_run(query, b, token.row, runs.left_at, runs.left);
        store_run(query, b, token.row, runs.right_at, runs.right);
        return;
    }
    task -= HEADS * KEY_TASKS;
#endif
    // The runs are read before the page is tested, so that their loads overlap the table's.
    if (task < KV_HEADS * KEY_TASKS) {
        const idx head = task / KEY_TASKS, column = task % KEY_TASKS * WIDTH;
        const Runs runs = key_runs(ARGS, token, head, column);
        if (token.page < 0) return;
        const idx b = token.page * KV_HEADS + head;
#if key_FINDS_SCALES
        FIND_SCALE(key, N - PAIRS);
#endif
        STORE_RUN(key, runs.left, runs.left_at);
        if (runs.right_at >= 0) STORE_RUN(key, runs.right, runs.right_at);
    } else {
        task -= KV_HEADS * KEY_TASKS;
        const idx head = task / VALUE_TASKS, column = task % VALUE_TASKS * WIDTH;
        const Runs runs = value_runs(ARGS, token, head, column);
        if (token.page < 0) return;
        const idx b = token.page * KV_HEADS + head;
#if value_FINDS_SCALES
        FIND_SCALE(value, VALUE_SIZE);
#endif
        STORE_RUN(value, runs.left, runs.left_at);
    }
}
