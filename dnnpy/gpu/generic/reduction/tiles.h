// What kernels that reduce any axes share. They see src as rows of COLUMNS elements, along its
// contiguous axis. Each of OUTPUTS takes ROWS rows in turn, and a step reads a chunk of 8 columns.
//
//   ALONG_ROWS: the columns are reduced too      otherwise each column has a result
//
//          | 8 | 8 | 8 |3|                              | 8 | 8 | 8 |3|
//   row 0  | 0 | 1 | 0 |1|  one task             row 0  | 0 | 0 | 0 |0|  a task for each chunk
//   row 1  | 0 | 1 | 0 |1|                       row 1  | 1 | 1 | 1 |1|  (lanes, with LANES = 2)
//
// GROUP        work-items in a group
// LANES        those of them that share a task, and take its STEPS in turn
// HELD         chunks that a work-item has sums for; down the columns, a task is so many wide
// SPLITS       groups that share a task, each with SPLIT_STEPS steps. A second launch joins their
//              partial results, in a fixed order.
// TASKS_EACH   tasks that a work-item takes one after another
//
// The includer defines IDENTITY, COMBINE(x, y), and PARTS, the number of sums for each result.
// Without LANES this is for the reference.

#include "_codegen/include/dequantize.h"

// Results are numbered in row-major order, and each has TERMS terms.
#define RESULT_COLUMNS (ALONG_ROWS ? 1 : COLUMNS)
#define TERMS ((long)ROWS * (ALONG_ROWS ? COLUMNS : 1))

typedef struct {
    idx b, i, n;
} Place;
#define AT(macro, place) macro((place).b, (place).i, (place).n)

INLINE Place place_of(PARAMS, idx output, idx row, idx n) {
    if (REDUCED_ROW_AXES == 1) return (Place){output, row, n};
    const uidx flat = output * ROWS + row;
    return (Place){flat / SHEET_ROWS, flat % SHEET_ROWS, n};
}

INLINE Place place_of_term(PARAMS, long result, long term) {
    const idx columns = max((idx)COLUMNS, (idx)1);
    if (ALONG_ROWS) return place_of(ARGS, result, term / columns, term % columns);
    return place_of(ARGS, result / columns, term, result % columns);
}

#ifndef LANES
// Sets `total` to the combination of `value` over all k. Blocks keep a long sum accurate.
#define REDUCE(total, k, count, value)                                  \
    total = IDENTITY;                                                   \
    for (long k = 0; k < (count);) {                                    \
        real block = IDENTITY;                                          \
        for (const long end = min(k + 1024, (long)(count)); k < end; k++) { \
            const real next = value;                                    \
            block = COMBINE(block, next);                               \
        }                                                               \
        total = COMBINE(total, block);                                  \
    }
#else
#define CHUNKS CEIL_DIV(COLUMNS, 8)
#define TASKS_PER_OUTPUT (ALONG_ROWS ? 1 : CEIL_DIV(CHUNKS, HELD))
#define TASKS_SIDE_BY_SIDE (GROUP / LANES)
#define WIDTH (ALONG_ROWS ? 1 : 8)  // results in a chunk
#define HELD_STEPS (ALONG_ROWS ? HELD : 1)
#define IN_GROUPS kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void

typedef struct {
    idx output, column, split, lane;
    bool exists;  // Spare work-items take no step, but reach every barrier.
} Task;

INLINE Task task_at(PARAMS, idx turn) {
    const ulong count = (ulong)OUTPUTS * TASKS_PER_OUTPUT;
    const uint groups = GROUPS_PER_SPLIT, group = get_group_id(0), own = get_local_id(0);
    const uint beside = ALONG_ROWS ? own / LANES : own % TASKS_SIDE_BY_SIDE;
    const ulong index = ((ulong)(group % groups) * TASKS_EACH + turn) * TASKS_SIDE_BY_SIDE + beside;
    const ulong nearest = min(index, count - 1);
    return (Task){nearest / TASKS_PER_OUTPUT, nearest % TASKS_PER_OUTPUT * (HELD * 8),
                  group / groups, ALONG_ROWS ? own % LANES : own / TASKS_SIDE_BY_SIDE, index < count};
}

#if HELD > 4
#define FOR_HELD(h) _Pragma("unroll 1") for (idx h = 0; h < HELD; h++)
#else
#define FOR_HELD(h) _Pragma("unroll") for (idx h = 0; h < HELD; h++)
#endif
#if GROUP > 1
#define SEVERAL_LOADS _Pragma("unroll 4")
#else
#define SEVERAL_LOADS _Pragma("unroll 1")
#endif

#define HAS_COLUMN(task, h) (HELD == 1 || task.column + h * 8 < COLUMNS)
#define FOR_OWN_CHUNKS(task, step, h)                                                  \
    const idx first = task.split * SPLIT_STEPS;                                        \
    const idx end = task.exists ? first + min(SPLIT_STEPS, STEPS - first) : 0;         \
    SEVERAL_LOADS for (idx step = first + task.lane * HELD_STEPS; step < end;          \
                       step += LANES * HELD_STEPS)                                     \
        FOR_HELD(h) if (ALONG_ROWS ? step + h < end : HAS_COLUMN(task, h))

INLINE Place chunk_at(PARAMS, Task task, idx step, idx h) {
    if (!ALONG_ROWS) return place_of(ARGS, task.output, step, task.column + h * 8);
    const idx row = REDUCED_ROW_AXES ? (uidx)(step + h) / CHUNKS : 0;
    return place_of(ARGS, task.output, row, (step + h - row * CHUNKS) * 8);
}

#define IS_WHOLE(place) (COLUMNS % 8 == 0 || place.n + 8 <= COLUMNS)

// Columns past the row's end repeat the last.
INLINE real8 read_chunk(PARAMS, Place at) {
    if (IS_WHOLE(at)) return AT(src_value8, at);
#define COLUMN(lane) src_value(at.b, at.i, min(at.n + lane, (idx)COLUMNS - 1))
    return (real8)(COLUMN(0), COLUMN(1), COLUMN(2), COLUMN(3), COLUMN(4), COLUMN(5), COLUMN(6), 0);
}

INLINE real8 with_terms(PARAMS, real8 sums, real8 terms, Place at) {
#if ALONG_ROWS
    if (!IS_WHOLE(at))
        terms = (real8)(0, 1, 2, 3, 4, 5, 6, 7) < (real8)(COLUMNS - at.n) ? terms : (real8)IDENTITY;
#endif
    return COMBINE(sums, terms);
}

// Leaves in lane 0 the combination of each of `count` values over `lanes`, which lie `apart`.
// The bound is a constant so that the values stay in registers.
#define FOR_VALUES(k) _Pragma("unroll") for (int k = 0; k < PARTS * WIDTH; k++) if (k < count)
INLINE void join_lanes(real* values, int count, local real* shared, int lane, int lanes, int apart) {
    if (GROUP == 1 || lanes == 1) return;
    local real* own = shared + get_local_id(0);
    FOR_VALUES(k) own[k * GROUP] = values[k];
    for (int gap = lanes / 2; gap > 0; gap /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (lane >= gap) continue;
        FOR_VALUES(k) {
            const real mine = values[k], other = own[k * GROUP + gap * apart];
            own[k * GROUP] = values[k] = COMBINE(mine, other);
        }
    }
}

// A work-item's sums become the task's: values[part * WIDTH + column], for held chunk h.
#define HELD_RESULTS (ALONG_ROWS ? 1 : HELD)
INLINE void join_task(Task task, real8 (*sums)[PARTS], idx h, real* values, local real* shared) {
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
        real8 x = sums[h][part];
#if ALONG_ROWS
        FOR_HELD(other) if (other) x = COMBINE(x, sums[other][part]);
        x.lo = COMBINE(x.lo, x.hi);
        x.s01 = COMBINE(x.s01, x.s23);
        values[part] = COMBINE(x.s0, x.s1);
#else
#pragma unroll
        for (int k = 0; k < 8; k++, x = x.s12345670) values[part * 8 + k] = x.s0;
#endif
    }
    join_lanes(values, PARTS * WIDTH, shared, task.lane, LANES, ALONG_ROWS ? 1 : TASKS_SIDE_BY_SIDE);
}

INLINE void publish_partials(PARAMS, Task task, idx h, const real* values) {
#pragma unroll
    for (int k = 0; k < WIDTH; k++) {
        const idx n = task.column + h * 8 + k;
        const long place = ((long)task.output * RESULT_COLUMNS + n) * SPLITS + task.split;
#pragma unroll
        for (int part = 0; part < PARTS; part++)
            if (n < COLUMNS) partials_ptr[place * PARTS + part] = values[part * WIDTH + k];
    }
}

// In the second launch, JOIN_LANES work-items combine each of `runs` runs of `length` partials.
// It returns the run's number in the one that has the values, and -1 in the others.
INLINE long join_partials(PARAMS, long runs, long length, real* values, local real* shared) {
    const int lanes = JOIN_LANES, lane = (uint)get_local_id(0) % lanes;
    const long run = (long)get_group_id(0) * (GROUP / lanes) + (uint)get_local_id(0) / lanes;
    for (int part = 0; part < PARTS; part++) values[part] = IDENTITY;
    for (long k = lane; k < length && run < runs; k += lanes)
        for (int part = 0; part < PARTS; part++) {
            const real other = partials_ptr[(run * length + k) * PARTS + part];
            values[part] = COMBINE(values[part], other);
        }
    join_lanes(values, PARTS, shared, lane, lanes, 1);
    return lane == 0 && run < runs ? run : -1;
}
#endif
