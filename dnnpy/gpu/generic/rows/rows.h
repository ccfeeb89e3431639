// What kernels that reduce a row share. LANES work-items take a row's chunks of 8 columns in turn.
//
//          | 8 | 8 | 8 | 8 | 8 | 8 |3|        LANES = 4, ROWS = 2
//   row 0  | 0 | 1 | 2 | 3 | 0 | 1 |2|
//   row 1  | 4 | 5 | 6 | 7 | 4 | 5 |6|        (work-items of one group)
//
// ROWS      rows per work-group: side by side if BY_GROUP, else one after another
// KEPT      chunks that a work-item keeps between passes; 0 if the row is too long and is read again
//
// The includer defines `process_row`. Without LANES this is the reference: a work-item for each row.

#include "_codegen/include/dequantize.h"

#ifdef LANES
typedef struct {
    idx b, m, lane;
    bool exists;  // A group's spare rows repeat the last one, to reach every barrier.
    local real* shared;
} Row;

#define LANE_NUMBERS (real8)(0, 1, 2, 3, 4, 5, 6, 7)
#define FIRST_LANES(count) (LANE_NUMBERS < (real8)(count))

#if KEPT && BY_GROUP
#define FOR_OWN_CHUNKS(c, n) \
    _Pragma("unroll") for (idx c = 0, n = row.lane * 8; c < KEPT; c++, n += LANES * 8) if (n < N)
#else
#define FOR_OWN_CHUNKS(c, n) for (idx c = 0, n = row.lane * 8; n < N; c++, n += LANES * 8)
#endif

// Declares a function that reads a chunk by `value`. Columns past the row's end repeat the last.
#define CHUNK_READER(name, value)                                \
    INLINE real8 name(PARAMS, Row row, idx n) {                  \
        if (N % 8 == 0 || n + 8 <= N) return value##8(row.b, row.m, n); \
        real8 x = 0;                                             \
        _Pragma("unroll 1") for (int i = 0; i < 8; i++) {        \
            x.s0 = value(row.b, row.m, min(n + i, (idx)N - 1));  \
            x = x.s12345670;                                     \
        }                                                        \
        return x;                                                \
    }
CHUNK_READER(read_chunk, src_value)

// The lanes of a row meet in two rounds: LANES to FAN values, and those to one. A kernel may reduce
// twice, with `place` 0 and 1.
#define FAN (LANES < 16 ? LANES : 16)
#define SHARED_PER_ROUND (LANES + FAN)
#define ROW_REDUCTION(name, combine, place)                                          \
    INLINE real name(Row row, real8 x) {                                             \
        x.lo = combine(x.lo, x.hi);                                                  \
        real value = combine(combine(x.s0, x.s1), combine(x.s2, x.s3));              \
        if (LANES == 1) return value;                                                \
        local real* values = row.shared + place * SHARED_PER_ROUND;                  \
        values[row.lane] = value;                                                    \
        barrier(CLK_LOCAL_MEM_FENCE);                                                \
        if (LANES > FAN) {                                                           \
            if (row.lane < FAN) {                                                    \
                for (int i = FAN; i < LANES; i += FAN) value = combine(value, values[row.lane + i]); \
                values[LANES + row.lane] = value;                                    \
            }                                                                        \
            barrier(CLK_LOCAL_MEM_FENCE);                                            \
            values += LANES;                                                         \
        }                                                                            \
        value = values[0];                                                           \
        for (int i = 1; i < FAN; i++) value = combine(value, values[i]);             \
        return value;                                                                \
    }
#define PLUS(a, b) ((a) + (b))
ROW_REDUCTION(row_sum, PLUS, 0)

INLINE void process_row(PARAMS, Row row);

INLINE Row row_at(PARAMS, ulong index, idx lane, local real* shared) {
    const ulong count = (ulong)BATCH * M, nearest = min(index, count - 1);
    const idx b = BATCH == 1 ? 0 : nearest / (uidx)M;
    const Row row = {b, nearest - (ulong)b * M, lane, index < count, shared};
    return row;
}

#if BY_GROUP
kernel __attribute__((reqd_work_group_size(LANES * ROWS, 1, 1))) void rows_vector(PARAMS) {
    local real shared[ROWS][2 * SHARED_PER_ROUND];
    const uint own = get_local_id(0) / LANES, lane = get_local_id(0) % LANES;
    process_row(ARGS, row_at(ARGS, (ulong)get_group_id(0) * ROWS + own, lane, shared[own]));
}
#else
kernel __attribute__((reqd_work_group_size(1, 1, 1))) void rows_vector(PARAMS) {
    const ulong first = get_global_id(0) * (ulong)ROWS, end = min(first + ROWS, (ulong)BATCH * M);
    for (ulong index = first; index < end; index++) process_row(ARGS, row_at(ARGS, index, 0, 0));
}
#endif

#else
INLINE void process_row(PARAMS, idx b, idx m);

kernel void rows_ref(PARAMS) {
    const long index = get_global_id(0);
    if (index < (long)BATCH * M) process_row(ARGS, index / M, index % M);
}
#endif
