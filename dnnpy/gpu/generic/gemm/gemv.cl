// A few vectors times a matrix, which is read once, straight from global memory.
//
// `mat` is the weights and `vec` is src, or the other way round if SWAPPED. A work-group takes ROWS
// vectors and COLUMN_LANES * COLUMNS columns of the matrix. Its work-items take turns along K:
//
//              COLUMNS
//             +-------+-------+-------+
//       SPAN  |  0, 0 |  0, 1 |  0, 2 |     k lane, column lane
//             +-------+-------+-------+
//             |  1, 0 |  1, 1 |  1, 2 |     After K_LANES spans, lane 0 has its next turn.
//             +-------+-------+-------+     At the end the k lanes add up through local memory.
//
//   ALONG_K      whether the matrix is read in runs of 8 along K. If not, COLUMNS is 8.
//   SPAN         a run of K over which no scale or zero point changes
//   RUNS         a span is read in steps of RUNS * 8, whose loads are all issued first
//   NEAR_LANES   how many consecutive work-items differ only in their k lane
//   NIBBLE_WORDS 4-bit integers are read as this many 32-bit words at once; 0 to use the accessors
//   GATHERERS    how many work-items share the last additions of one result

#include "gpu/generic/gemm/gemm_sums.h"

#if SWAPPED
#define ALL_ROWS N
#define ALL_COLUMNS M
#define M_AND_N(row, column) column, row
#else
#define ALL_ROWS M
#define ALL_COLUMNS N
#define M_AND_N(row, column) row, column
#endif
#define STEP (RUNS * 8)
// The mins of one operand multiply the sums of the other over a span. Those are the products with
// a vector of ones, or with a column of ones, and lie in one more row or column of `sums`.
#define SUM_ROWS (ROWS + HAS_vec_mins)
#define SUM_COLUMNS (COLUMNS + HAS_mat_mins)
#define LINES (ALONG_K ? COLUMNS : 8)
#define K_LANES (THREADS / COLUMN_LANES)
#define WIDTH (COLUMN_LANES * COLUMNS)
#define RESULTS (ROWS * WIDTH)
#define row_at(r) min(row + (r), (idx)ALL_ROWS - 1)
#define column_at(c) (EVEN_COLUMNS ? column + (c) : min(column + (c), (idx)ALL_COLUMNS - 1))

typedef union {
    mat_t8 all;
    mat_t lanes[8];
} mat_lanes;

#if NIBBLE_WORDS
typedef uint run_t;

INLINE run_t pack(mat_t8 nibbles) { return as_uint(nibbles.even | nibbles.odd << (uchar)4); }
// Halved axis by axis, the addresses of neighbouring lines are seen to differ by a constant.
#define word_at(b, i, j) \
    (mat_ptr + mat_offset(b, 0, 0) / 2 + mat_offset(0, 0, j) / 2 + mat_offset(0, i, 0) / 2)
#define get_run(b, i, j) (*(global const uint*)word_at(b, i, j))

// A nibble under the exponent that gives its lowest bit the value 1 is the float `base + nibble`.
// That spares a conversion, which is slow, and most shifts. `unit` is the float 2^23.
INLINE sum_t centred(run_t word, int lane, sum_t zero, uint unit) {
#if HAS_mat_codebook
    return mat_number(word >> lane * 4 & 15) - zero;
#else
    const int is_signed = mat_type == TYPE_s4, shift = lane % 4 * 4;
    if (is_signed) word ^= 0x88888888u;
    const float biased = as_float(word >> lane / 4 * 16 & 15u << shift | unit - (shift << 23));
    const float base = (1 << 23 - shift) + is_signed * 8;
    return ZEROS_ARE_SMALL ? biased - (base + zero) : biased - base - zero;
#endif
}
#else
typedef mat_t8 run_t;
#define pack(elements) (elements)
#define get_run mat_get8

INLINE sum_t centred(run_t run, int lane, sum_t zero, uint unit) {
    const mat_lanes elements = {run};
    return (sum_t)mat_number(elements.lanes[lane]) - zero;
}
#endif

// Adds the products from k on: a whole step, or else one run, of which only k < end counts.
INLINE void add_step(PARAMS, bool is_whole, sum_t sums[SUM_ROWS][SUM_COLUMNS],
                     const sum_t* mat_zeros, const sum_t* vec_zeros, idx b, idx row, idx column,
                     idx k, idx end) {
    run_t runs[RUNS][LINES];
    UNROLLED for (int line = 0; line < LINES; line++) {
#if NIBBLE_WORDS == 4
        if (is_whole) {
            const uint4 words = *(global const uint4*)word_at(b, column_at(line), k);
            runs[0][line] = words.x, runs[1][line] = words.y;
            runs[2][line] = words.z, runs[3][line] = words.w;
            continue;
        }
#endif
        UNROLLED for (int r = 0; r < RUNS; r++) {
            if (r > 0 && !is_whole) continue;
#if ALONG_K
            runs[r][line] = is_whole ? get_run(b, column_at(line), k + r * 8)
                                     : pack(GATHER8(mat, b, column_at(line), k, end));
#else
            const idx i = is_whole ? k + r * 8 + line : min(k + line, end - 1);
            runs[r][line] = is_whole || EVEN_COLUMNS ? get_run(b, i, column)
                                                     : pack(GATHER8(mat, b, i, column, ALL_COLUMNS));
#endif
        }
    }
    // M is positive. A compiler that cannot know it keeps this in a register, and can then mask a
    // nibble and set its exponent in one instruction.
    const uint unit = 0x4b000000u | (uint)M >> 31;
    UNROLLED for (int r = 0; r < RUNS; r++) {
        if (r > 0 && !is_whole) continue;
        sum_t x[ROWS][8];
        UNROLLED for (int v = 0; v < ROWS; v++) {
            const union {
                vec_t8 all;
                vec_t lanes[8];
            } run = {GET8_OR_GATHER(vec, is_whole, b, row_at(v), k + r * 8, end)};
            UNROLLED for (int d = 0; d < 8; d++)
                x[v][d] = is_whole || k + d < end ? (sum_t)vec_number(run.lanes[d]) - vec_zeros[v] : 0;
        }
        UNROLLED for (int d = 0; d < 8; d++) {
            UNROLLED for (int c = 0; c < COLUMNS; c++) {
                sum_t w = centred(runs[r][ALONG_K ? c : d], ALONG_K ? d : c, mat_zeros[c], unit);
                if (!is_whole && k + d >= end) w = 0;
                UNROLLED for (int v = 0; v < ROWS; v++) sums[v][c] += x[v][d] * w;
                if (HAS_vec_mins) sums[SUM_ROWS - 1][c] += w;
            }
            UNROLLED for (int v = 0; v < ROWS * HAS_mat_mins; v++) sums[v][SUM_COLUMNS - 1] += x[v][d];
        }
    }
}

// Reads one parameter of the matrix for each of a work-item's columns.
#if COLUMNS == 8
#define READ_COLUMNS(X, convert, values) \
    vstore8(convert(X##_number8(GET8_OR_GATHER(X, EVEN_COLUMNS, b, start, column, ALL_COLUMNS))), 0, values)
#else
#define READ_COLUMNS(X, convert, values) \
    UNROLLED for (int c = 0; c < COLUMNS; c++) values[c] = NUMBER(X, b, start, column_at(c))
#endif

INLINE void add_span(PARAMS, total_t totals[ROWS][COLUMNS], idx b, idx row, idx column, idx start) {
    sum_t mat_zeros[COLUMNS], vec_zeros[ROWS], sums[SUM_ROWS][SUM_COLUMNS] = {{0}};
    total_t mat_scales[COLUMNS], mat_super_scales[COLUMNS], mat_mins[COLUMNS], mat_super_mins[COLUMNS];
    READ_COLUMNS(mat_zero_points, convert_sum8, mat_zeros);
    READ_COLUMNS(mat_scales, convert_total8, mat_scales);
    READ_COLUMNS(mat_super_scales, convert_total8, mat_super_scales);
    READ_COLUMNS(mat_mins, convert_total8, mat_mins);
    READ_COLUMNS(mat_super_mins, convert_total8, mat_super_mins);
    UNROLLED for (int v = 0; v < ROWS; v++) {
        vec_zeros[v] = NUMBER(vec_zero_points, b, row_at(v), start);
#if HAS_src_reductions
        UNROLLED for (int c = 0; c < COLUMNS; c++)
            if (start % K_GROUP == 0)
                sums[v][c] = zero_point_term(ARGS, b, M_AND_N(row_at(v), column_at(c)), start);
#endif
    }

    const idx length = EVEN_SPANS ? SPAN : min((idx)SPAN, (idx)K - start);
    const bool has_whole_runs = SPAN % 8 == 0 && (ALONG_K || EVEN_COLUMNS || column + 8 <= ALL_COLUMNS);
    const idx whole = has_whole_runs ? length / STEP * STEP : 0, end = start + length;
#pragma unroll 1
    for (idx done = 0; done < SPAN && done < whole; done += STEP)
        add_step(ARGS, true, sums, mat_zeros, vec_zeros, b, row, column, start + done, end);
#pragma unroll 1
    for (idx done = whole; done < length; done += 8)
        add_step(ARGS, false, sums, mat_zeros, vec_zeros, b, row, column, start + done, end);

    UNROLLED for (int v = 0; v < ROWS; v++) {
#define OF_VECTOR(X) ((total_t)NUMBER(X, b, row_at(v), start))
        const total_t vec_scale = OF_VECTOR(vec_super_scales) * OF_VECTOR(vec_scales);
        const total_t vec_min = OF_VECTOR(vec_super_mins) * OF_VECTOR(vec_mins);
        UNROLLED for (int c = 0; c < COLUMNS; c++) {
            const total_t mat_scale = mat_super_scales[c] * mat_scales[c];
            const total_t mat_min = mat_super_mins[c] * mat_mins[c];
            totals[v][c] += (total_t)sums[v][c] * vec_scale * mat_scale;
            if (HAS_mat_mins) totals[v][c] += sums[v][SUM_COLUMNS - 1] * vec_scale * mat_min;
            if (HAS_vec_mins) totals[v][c] += sums[SUM_ROWS - 1][c] * vec_min * mat_scale;
        }
    }
}

kernel THREAD_WIDTH __attribute__((reqd_work_group_size(THREADS, 1, 1))) void gemv(PARAMS) {
    local total_t shares[K_LANES][RESULTS + 1];
    const uint id = get_local_id(0), column_lane = id / NEAR_LANES % COLUMN_LANES;
    const uint k_lane = id / (NEAR_LANES * COLUMN_LANES) * NEAR_LANES + id % NEAR_LANES;
    const uint row_tiles = SWAPPED ? CEIL_DIV((uint)N, ROWS) : TILES_PER_SHEET(ROWS);
    const uint column_tiles = CEIL_DIV((uint)ALL_COLUMNS, WIDTH);
    const uint tile = get_group_id(0) / row_tiles, sheet = tile / column_tiles, split = sheet % SPLITS;
    ENTER_ROW_TILE(b, row, sheet / SPLITS, get_group_id(0) % row_tiles, ROWS);
    const idx first_column = tile % column_tiles * WIDTH, column = first_column + column_lane * COLUMNS;

    total_t totals[ROWS][COLUMNS];
    UNROLLED for (int v = 0; v < ROWS; v++)
        UNROLLED for (int c = 0; c < COLUMNS; c++) totals[v][c] = 0;
    const uint first = split * SPLIT_LENGTH, end = min(first + SPLIT_LENGTH, (uint)K);
    if (column < ALL_COLUMNS)
        for (uint start = first + k_lane * SPAN; start < end; start += (uint)K_LANES * SPAN)
            add_span(ARGS, totals, b, row, column, start);

    UNROLLED for (int v = 0; v < ROWS; v++)
        UNROLLED for (int c = 0; c < COLUMNS; c++)
            shares[k_lane][v * WIDTH + column_lane * COLUMNS + c] = totals[v][c];
    barrier(CLK_LOCAL_MEM_FENCE);
#if GATHERERS > 1
    if (id < GATHERERS * RESULTS) {
        total_t total = 0;
        UNROLLED for (int turn = 0; turn < K_LANES / GATHERERS; turn++)
            total += shares[turn * GATHERERS + id / RESULTS][id % RESULTS];
        shares[id / RESULTS][id % RESULTS] = total;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
#pragma unroll 1
    for (uint place = id; place < RESULTS; place += THREADS) {
        total_t total = 0;
        UNROLLED for (int lane = 0; lane < (GATHERERS > 1 ? GATHERERS : K_LANES); lane++)
            total += shares[lane][place];
        const idx r = row + place / WIDTH, c = first_column + place % WIDTH;
        if (r < ALL_ROWS && c < ALL_COLUMNS) deliver(ARGS, total, split, b, M_AND_N(r, c));
    }
}
