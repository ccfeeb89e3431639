// dst = (src - mean) / sqrt(variance + EPSILON) * weights, over each set: the SET_CHANNELS channels
// of one group in one sample. The epilogue adds the bias. tiles.h has the tiling, and a result
// there is one channel of one sample.
//
// `reduce_tiles` sums x and x^2 about each set's origin, `join_splits` makes the set's statistics,
// and `normalize_tiles` reads src again. With a given mean and variance only the last runs.

#include "gpu/generic/origin.h"
#define PARTS 2
#define IDENTITY ((real)0)
#define COMBINE(x, y) (x + y)
#include "gpu/generic/reduction/tiles.h"

#define SETS ((long)OUTPUTS * RESULT_COLUMNS / SET_CHANNELS)
#define SET_TERMS (TERMS * SET_CHANNELS)
#ifndef HAS_weights
#define weights_load(b, i, n) ((real)1)
#endif

INLINE real sample_of(PARAMS, long set, int which) {
    const long result = set * SET_CHANNELS + SAMPLE(SET_CHANNELS, which);
    const idx n = ALONG_ROWS ? SAMPLE(COLUMNS, which) : result % COLUMNS;
    const Place at = place_of(ARGS, result / RESULT_COLUMNS, SAMPLE(ROWS, which), n);
    return AT(src_value, at);
}

INLINE real origin_of(PARAMS, long set) {
    return median(sample_of(ARGS, set, 0), sample_of(ARGS, set, 1), sample_of(ARGS, set, 2));
}

#ifdef LANES
// Runs the statements for each result `k` of held chunk h. They set `value[k]` of some arrays, of
// which SPREAD makes vectors.
#define FOR_RESULTS(task, h, k, n) \
    _Pragma("unroll") for (idx k = 0, n = 0; n = min(task.column + h * 8 + k, (idx)COLUMNS - 1), k < WIDTH; k++)
#define SET_OF(task, n)                                   \
    (ALONG_ROWS ? (long)((uidx)task.output / SET_CHANNELS) \
                : (long)task.output * (COLUMNS / SET_CHANNELS) + (uidx)n / SET_CHANNELS)
#if ALONG_ROWS
#define SPREAD(v) (real8)v[0]
#else
#define SPREAD(v) (real8)(v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7])
#endif
#define OWN(h) (ALONG_ROWS ? 0 : h)

#ifndef HAS_mean
INLINE void reduce_task(PARAMS, Task task, local real* shared) {
    real8 sums[HELD][PARTS], origins[HELD_RESULTS];
    FOR_HELD(h) {
        sums[h][0] = sums[h][1] = 0;
        if (h >= HELD_RESULTS) continue;
        real origin[WIDTH];
        FOR_RESULTS(task, h, k, n)
            origin[k] = k > 0 && SET_CHANNELS % 8 == 0 ? origin[0] : origin_of(ARGS, SET_OF(task, n));
        origins[h] = SPREAD(origin);
    }
    FOR_OWN_CHUNKS(task, step, h) {
        const Place at = chunk_at(ARGS, task, step, h);
        const real8 x = read_chunk(ARGS, at) - origins[OWN(h)];
        sums[h][0] = with_terms(ARGS, sums[h][0], x, at);
        sums[h][1] = with_terms(ARGS, sums[h][1], x * x, at);
    }
#pragma unroll 1
    for (idx h = 0; h < HELD_RESULTS; h++) {
        real values[PARTS * WIDTH];
        join_task(task, sums, HELD_RESULTS > 1 ? h : 0, values, shared);
        if (!task.lane && task.exists) publish_partials(ARGS, task, h, values);
    }
}

IN_GROUPS reduce_tiles(PARAMS) {
    local real shared[GROUP * PARTS * WIDTH];
    for (idx turn = 0; turn < TASKS_EACH; turn++) reduce_task(ARGS, task_at(ARGS, turn), shared);
}

// The mean stays in two parts, as their sum would round away what the origin saved.
IN_GROUPS join_splits(PARAMS) {
    local real shared[GROUP * PARTS];
    real sums[PARTS];
    const long set = join_partials(ARGS, SETS, (long)SET_CHANNELS * SPLITS, sums, shared);
    if (set < 0) return;
    const real mean = sums[0] / SET_TERMS, variance = sums[1] / SET_TERMS - mean * mean;
    statistics_ptr[set * 3] = origin_of(ARGS, set);
    statistics_ptr[set * 3 + 1] = mean;
    statistics_ptr[set * 3 + 2] = 1 / sqrt((variance < 0 ? 0 : variance) + EPSILON);
}
#endif

INLINE void normalize_task(PARAMS, Task task) {
    real8 origins[HELD_RESULTS], means[HELD_RESULTS], factors[HELD_RESULTS];
    FOR_HELD(h) {
        if (h >= HELD_RESULTS) continue;
        real origin[WIDTH], mean[WIDTH], factor[WIDTH];
        FOR_RESULTS(task, h, k, n) {
            const Place at = place_of(ARGS, task.output, 0, n);
#ifdef HAS_mean
            origin[k] = AT(mean_load, at), mean[k] = 0;
            factor[k] = 1 / sqrt(AT(variance_load, at) + EPSILON);
#else
            global const real* statistics = statistics_ptr + SET_OF(task, n) * 3;
            origin[k] = statistics[0], mean[k] = statistics[1], factor[k] = statistics[2];
#endif
            factor[k] *= AT(weights_load, at);
        }
        origins[h] = SPREAD(origin), means[h] = SPREAD(mean), factors[h] = SPREAD(factor);
    }
    FOR_OWN_CHUNKS(task, step, h) {
        const Place at = chunk_at(ARGS, task, step, h);
        const real8 x = (read_chunk(ARGS, at) - origins[OWN(h)] - means[OWN(h)]) * factors[OWN(h)];
        store_result_upto8(ARGS, x, at.b, at.i, at.n);
    }
}

IN_GROUPS normalize_tiles(PARAMS) {
    for (idx turn = 0; turn < TASKS_EACH; turn++) normalize_task(ARGS, task_at(ARGS, turn));
}
#else
INLINE Place member_of(PARAMS, long set, long k) {
    return place_of_term(ARGS, set * SET_CHANNELS + k / TERMS, k % TERMS);
}

INLINE real centred(PARAMS, long set, long k, real origin, real mean) {
    const Place at = member_of(ARGS, set, k);
    return AT(src_value, at) - origin - mean;
}

INLINE real square(real x) { return x * x; }

kernel void reduce_ref(PARAMS) {
    const long set = get_global_id(0);
    if (set >= SETS) return;
#ifdef HAS_mean
    const Place first = member_of(ARGS, set, 0);
    const real origin = AT(mean_load, first), mean = 0, variance = AT(variance_load, first);
#else
    const real origin = origin_of(ARGS, set);
    real mean, variance;
    REDUCE(mean, k, SET_TERMS, centred(ARGS, set, k, origin, 0))
    mean /= SET_TERMS;
    REDUCE(variance, k, SET_TERMS, square(centred(ARGS, set, k, origin, mean)))
    variance /= SET_TERMS;
#endif
    const real factor = 1 / sqrt(variance + EPSILON);
    for (long k = 0; k < SET_TERMS; k++) {
        const Place at = member_of(ARGS, set, k);
        const real x = centred(ARGS, set, k, origin, mean) * factor * AT(weights_load, at);
        store_result(x, at.b, at.i, at.n);
    }
}
#endif
