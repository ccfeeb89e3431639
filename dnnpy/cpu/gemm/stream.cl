// The CPU gemm for a few rows: weights go from memory straight into the multiply-adds, and scales
// apply once to each group along K. The tile and its parameters are in tile.h.
//
//                          PANEL
//                         +-----+- - - - - -+
//                 K_GROUP |.....|           |   a group comes from memory for the first strip of
//                   DEPTH |     |  weights  |   src, and from L1 for the others
//                         +-----+- - - - - -+
//              DEPTH
//            +-------+    +-----+-----------+
//      strip |.......|    |#####|   sums    |   ## in registers: all of the panel's width for a
//     TILE_M |  src  |    +-----+           |      low strip, and half of it for a tall one
//            +-------+    +-----------------+
//                                TILE_N
//
//   HEIGHTS          bit h is set if there is code for a strip of h rows; the tallest is HEIGHT
//   TALLEST_WIDE     the tallest strip whose sums fit the registers at the panel's whole width
//   ROW_STRIDE       elements from one row of the weights to the next, without NIBBLE_WORDS
//   PREFETCH_BYTES   how far ahead the weights are requested

#include "cpu/gemm/tile.h"

#if NIBBLE_WORDS
#include "cpu/gemm/nibbles.h"
#else
typedef float KGroupTotals[1];
#endif

typedef struct {
    idx b, n, first, end;
    int number;  // in its block of K
    int depth;   // where it starts in that block
    Parameters parameters[VECTORS];
} KGroup;

// Fixed bounds let the loops unroll before `height` and `width` are known, in the caller.
#define EACH_ROW_OF_STRIP UNROLLED for (int m = 0; m < HEIGHT; m++) if (m < height)
#define EACH_VECTOR_OF_STRIP UNROLLED for (int v = 0; v < VECTORS; v++) if (v < width)
#define EACH_REGISTER EACH_ROW_OF_STRIP EACH_VECTOR_OF_STRIP

// Adds one strip's share of a group to its sums, from vector `left` of the panel on.
INLINE void multiply(PARAMS, SumsRow* sums, const SrcRow* src, KGroupTotals* totals,
                     const KGroup* k_group, int vector, int left, const int height, const int width) {
    const idx n = k_group->n + LANES * left;
    const long last = k_group->depth + k_group->end - k_group->first;
    const Parameters* parameters = k_group->parameters + left;
    operands partial[HEIGHT][VECTORS], weights[VECTORS];
#if NIBBLE_WORDS
    // Few sums would each wait for their last addition, so odd steps go to a second set.
    const bool has_two_sets = height * width <= LANES / 2;
    operands second[HEIGHT][VECTORS];
    EACH_REGISTER partial[m][v] = second[m][v] = 0;
    Bytes bytes = address_of(weights, weights_offset(k_group->b, k_group->first, n));
    ROLLED for (long word = k_group->depth / 8; 8 * word < last; word++, bytes += 4 * PANEL) {
        EACH_VECTOR_OF_STRIP if (v * LANES % 16 == 0)
            prefetch_to_level(bytes + 4 * LANES * v + PREFETCH_BYTES, 1);
        UNROLLED for (int j = 0; j < NIBBLE_STEPS; j++) {
            const long step = word * NIBBLE_STEPS + j;
            EACH_VECTOR_OF_STRIP weights[v] = decode_step(read_words(bytes + 4 * LANES * v), j);
            EACH_REGISTER {
                if (has_two_sets && j % 2)
                    add_step(second[m][v], src[m].at[step], weights[v]);
                else
                    add_step(partial[m][v], src[m].at[step], weights[v]);
            }
        }
    }
    if (has_two_sets) EACH_REGISTER partial[m][v] += second[m][v];
    EACH_REGISTER partial[m][v] *= SUM_FACTOR;
    if (HAS_weights_zero_points || NIBBLE_BIAS)
        EACH_REGISTER partial[m][v] += (parameters[v].zeros + NIBBLE_BIAS) * totals[m][k_group->number];
    if (HAS_weights_mins)
        EACH_REGISTER sums[m].vectors[vector + left + v] -= parameters[v].mins * totals[m][k_group->number];
#else
    // Vectors that are not whole repeat the last that is; multiply_last_columns has their sums.
    EACH_REGISTER partial[m][v] = 0;
    long offsets[VECTORS];
    EACH_VECTOR_OF_STRIP {
        const idx column = n + LANES * v, last_whole = (N / LANES - 1) * LANES;
        offsets[v] = weights_offset(k_group->b, 0, N % PANEL ? SMALLER(column, last_whole) : column);
    }
    long row = (long)k_group->first * ROW_STRIDE;
    ROLLED for (long k = k_group->depth; k < last; k++, row += ROW_STRIDE) {
        EACH_VECTOR_OF_STRIP {
            if (v * LANES * weights_bits % 512 == 0)
                prefetch_to_level(address_of(weights, offsets[v] + row) + PREFETCH_BYTES, 1);
            weights[v] = adjacent_weights(offsets[v] + row);
            if (HAS_weights_mins) weights[v] = dequantized(weights[v], parameters[v]);
            else if (HAS_weights_zero_points) weights[v] -= parameters[v].zeros;
        }
        EACH_REGISTER partial[m][v] += src[m].at[k] * weights[v];
    }
#endif
    const bool scales_sums = HAS_weights_scales && (NIBBLE_WORDS || !HAS_weights_mins);
    EACH_VECTOR_OF_STRIP if (NIBBLE_WORDS || N % LANES == 0 || n + LANES * (v + 1) <= N)
        EACH_ROW_OF_STRIP sums[m].vectors[vector + left + v] +=
            scales_sums ? partial[m][v] * parameters[v].scales : partial[m][v];
}

// The columns that fill no whole vector.
INLINE void multiply_last_columns(PARAMS, SumsRow* sums, const SrcRow* src, Tile tile, idx start,
                                  idx stop) {
    const int v = tile.columns / LANES;
    const idx b = tile.b, n = tile.n + LANES * v;
    ROLLED for (idx k = start; k < stop; k++) {
        const operands weights = dequantized(stored_weights(ARGS, b, k, n), parameters_at(ARGS, b, k, n));
        ROLLED for (int m = 0; m < tile.rows; m++)
            sums[m].vectors[v] += src[m].at[k - start] * weights;
    }
}

INLINE void load_parameters(PARAMS, KGroup* k_group) {
    const idx b = k_group->b, k = k_group->first;
    UNROLLED for (int v = 0; v < VECTORS; v++)
        k_group->parameters[v] = parameters_at(ARGS, b, k, k_group->n + LANES * v);
    request_parameters(ARGS, b, k, k_group->n + PANEL);
}

// Whole strips of rows and whole panels are computed; what lies outside dst is never stored.
INLINE void clear_sums(SumsRow* sums, Tile tile, int padded_rows) {
    ROLLED for (int m = 0; m < padded_rows; m++)
        ROLLED for (int v = 0; v < CEIL_DIV(tile.columns, PANEL) * VECTORS; v++)
            sums[m].vectors[v] = 0;
}

// Strips are about equally tall. Each is the lowest that there is code for and that has its share.
INLINE int strip_height(int rows_left) {
    const int share = CEIL_DIV(rows_left, CEIL_DIV(rows_left, HEIGHT));
    UNROLLED for (int height = 1; height < HEIGHT; height++)
        if (HEIGHTS >> height & 1 && share <= height) return height;
    return HEIGHT;
}

#define MULTIPLY_IF_HEIGHT(h)                                                                    \
    if (HEIGHTS >> h & 1 && (HEIGHTS == 1 << h || heights[strip] == h)) {                        \
        const int width = h <= TALLEST_WIDE ? VECTORS : VECTORS / 2;                             \
        ROLLED for (int left = 0; left < VECTORS; left += width)                                 \
            multiply(ARGS, sums + m, src + m, totals + m, &k_group, n / LANES, left, h, width);    \
    }

CPU_KERNEL void gemm_stream(PARAMS) {
    SrcRow src[MAX_M + HEIGHT - 1] CACHE_ALIGNED;
    SumsRow sums[MAX_M + HEIGHT - 1] CACHE_ALIGNED;
    KGroupTotals totals[MAX_M + HEIGHT - 1];
    ENTER_TILE(tile);
    const int columns = NIBBLE_WORDS ? tile.columns : tile.columns / LANES * LANES;
    int heights[MAX_M], strips = 0, padded_rows = 0;
    ROLLED while (padded_rows < tile.rows)
        padded_rows += heights[strips++] = strip_height(tile.rows - padded_rows);

    clear_sums(sums, tile, padded_rows);
    ROLLED for (idx start = 0; start < K; start += DEPTH) {
        const int depth = SMALLER(DEPTH, K - start);
        const idx stop = start + depth;
        pack_src(ARGS, src, tile, padded_rows, start, depth);
#if NIBBLE_WORDS
        ROLLED for (int m = 0; m < padded_rows; m++) {
            if (has_extreme_values(src + m, depth))
                multiply_directly(ARGS, sums + m, src + m, tile, start, stop);
            prepare_for_nibbles(src + m, totals[m], start, stop);
        }
#else
        if (N % LANES && columns < tile.columns)
            multiply_last_columns(ARGS, sums, src, tile, start, stop);
#endif
        ROLLED for (int n = 0; n < columns; n += PANEL) {
            KGroup k_group;
            k_group.b = tile.b, k_group.n = tile.n + n, k_group.number = 0;
            ROLLED for (k_group.first = start; k_group.first < stop; k_group.first = k_group.end) {
                k_group.end = k_group_end(k_group.first, stop), k_group.depth = k_group.first - start;
                load_parameters(ARGS, &k_group);
                ROLLED for (int strip = 0, m = 0; strip < strips; m += heights[strip++]) {
                    MULTIPLY_IF_HEIGHT(1) MULTIPLY_IF_HEIGHT(2) MULTIPLY_IF_HEIGHT(3)
                    MULTIPLY_IF_HEIGHT(4) MULTIPLY_IF_HEIGHT(5) MULTIPLY_IF_HEIGHT(6)
                    MULTIPLY_IF_HEIGHT(7) MULTIPLY_IF_HEIGHT(8)
                }
                k_group.number++;
            }
        }
    }
    store_sums(ARGS, sums, 0, tile);
}
