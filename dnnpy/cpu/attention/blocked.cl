// Flash attention for a CPU. Rows run along the lanes of a vector, so the softmax needs no sum
// across lanes, and keys and values are used as they lie, an element at a time.
//
//   scores[key][rows]  = sum over d of    keys[key][d] * queries[d][rows]
//   sums[d][rows]     += sum over keys of values[key][d] * scores[key][rows]
//
// A panel is 2 vectors of rows. A block of TILE_KEYS keys is converted to f32 once, for all the
// tile's panels. Both products keep HEIGHT x 2 vectors in registers.

#include "cpu/attention/vectors.h"

#define HEIGHT (LANES / 2)
#define PANEL_ROWS (2 * LANES)
#define PANELS (TILE_ROWS / PANEL_ROWS)
// One more vector keeps a column from falling into a few sets of the cache.
#define KEY_PITCH (KEY_VECTORS | 1)
#define VALUE_PITCH (VALUE_VECTORS | 1)

typedef struct {
    Vector queries[KEY_VECTORS * LANES][2], sums[VALUE_VECTORS * LANES][2];
    Vector max[2], sum[2], first[2], end[2];  // The last two hold ints: each row's range of keys.
} Panel;

// c[i] += the sum over k of a[i * row_step + k * step] * b[k]
INLINE void multiply(floats c[HEIGHT][2], const float* a, const int row_step, const int step,
                     const Vector (*b)[2], const int depth) {
    _Pragma("unroll 2") for (int k = 0; k < depth; k++, a += step)
        UNROLLED for (int i = 0; i < HEIGHT; i++)
            UNROLLED for (int v = 0; v < 2; v++) c[i][v] += a[i * row_step] * b[k][v].all;
}

INLINE void load_panel(PARAMS, Tile tile, int first_row, Panel* panel) {
    for (int v = 0; v < 2; v++) {
        for (int l = 0; l < LANES; l++) {
            const Row row = row_of(tile, first_row + v * LANES + l);
            panel->first[v].lanes[l] = as_float(row.keys.first);
            panel->end[v].lanes[l] = as_float(row.keys.end);
        }
        ROLLED for (int d = 0; d < HEAD_SIZE; d += LANES) {
            floats square[LANES];
            ROLLED for (int l = 0; l < LANES; l++) {
                const Row row = row_of(tile, first_row + v * LANES + l);
                square[l] = query_vector(ARGS, flat_head(row), row.token, d);
            }
            transpose(square);
            UNROLLED for (int l = 0; l < LANES; l++) panel->queries[d + l][v].all = square[l];
        }
        for (int d = 0; d < VALUE_VECTORS * LANES; d++) panel->sums[d][v].all = 0;
        panel->max[v].all = -INFINITY, panel->sum[v].all = 0;
    }
}

INLINE void store_panel(PARAMS, Tile tile, int first_row, const Panel* panel) {
    ROLLED for (int v = 0; v < 2; v++)
        ROLLED for (int d = 0; d < VALUE_SIZE; d += LANES) {
            union { floats rows[LANES]; float8 chunks[LANES][LANES / 8]; } square;
            UNROLLED for (int l = 0; l < LANES; l++) square.rows[l] = panel->sums[d + l][v].all;
            transpose(square.rows);
            ROLLED for (int l = 0; l < LANES; l++)
                ROLLED for (int c = 0; c < LANES / 8; c++) {
                    const Partial partial = {square.chunks[l][c], {panel->max[v].lanes[l], panel->sum[v].lanes[l]}};
                    store_split(ARGS, tile, first_row + v * LANES + l, d + 8 * c, partial);
                }
        }
}

INLINE void mask_scores(PARAMS, Tile tile, int first_row, const Panel* panel, idx first, int count,
                        Vector scores[TILE_KEYS][2]) {
    for (int v = 0; v < 2; v++) {
#if HAS_mask
        for (int l = 0; l < LANES; l++) {
            const Row row = row_of(tile, first_row + v * LANES + l);
            for (int k = 0; k < count; k++) {
                const float bias = bias_of(ARGS, row, first + k);
                scores[k][v].lanes[l] = with_bias(scores[k][v].lanes[l], bias);
            }
        }
#else
        const ints from = bits_as(ints, panel->first[v].all), end = bits_as(ints, panel->end[v].all);
        for (int k = 0; k < count; k++)
            scores[k][v].all = (first + k >= from) & (first + k < end) ? scores[k][v].all : -INFINITY;
#endif
    }
}

CPU_KERNEL void attention(PARAMS) {
    const Tile tile = tile_of_group(ARGS, get_group_id(0));
    if (!has_work(tile)) return;
    Panel panels[PANELS];
    floats keys[TILE_KEYS][KEY_PITCH], values[TILE_KEYS][VALUE_PITCH];
    Vector scores[TILE_KEYS][2];
    const int used = CEIL_DIV(tile.rows, PANEL_ROWS);
    ROLLED for (int p = 0; p < used; p++) load_panel(ARGS, tile, p * PANEL_ROWS, &panels[p]);

    for (idx first = tile.keys.first; first < tile.keys.end; first += TILE_KEYS) {
        ROLLED for (int k = 0; k < TILE_KEYS && k < tile.keys.end - first + HEIGHT; k++) {
            const Slot slot = slot_of(ARGS, tile, first + k), ahead = slot_of(ARGS, tile, first + k + 8);
            PREFETCH_HEAD(key, HEAD_SIZE, ahead);
            PREFETCH_HEAD(value, VALUE_SIZE, ahead);
            for (int c = 0; c < KEY_VECTORS; c++)
                keys[k][c] = key_vector(ARGS, flat_page(tile, slot), slot.index, c * LANES);
            for (int c = 0; c < VALUE_VECTORS; c++)
                values[k][c] = value_vector(ARGS, flat_page(tile, slot), slot.index, c * LANES);
        }
        ROLLED for (int p = 0; p < used; p++) {
            Panel* panel = &panels[p];
            const int count = SMALLER(row_of(tile, (p + 1) * PANEL_ROWS - 1).keys.end - first, TILE_KEYS);
            if (count <= 0) continue;
            ROLLED for (int k = 0; k < count; k += HEIGHT) {
                floats dots[HEIGHT][2];
                UNROLLED for (int i = 0; i < HEIGHT; i++) dots[i][0] = dots[i][1] = 0;
                multiply(dots, (const float*)keys[k], KEY_PITCH * LANES, 1, panel->queries, HEAD_SIZE);
                UNROLLED for (int i = 0; i < HEIGHT; i++)
                    UNROLLED for (int v = 0; v < 2; v++) scores[k + i][v].all = score_of(dots[i][v]);
            }
            if (!is_unmasked(tile, first)) mask_scores(ARGS, tile, p * PANEL_ROWS, panel, first, count, scores);

            floats largest[2] = {panel->max[0].all, panel->max[1].all}, factors[2];
            for (int k = 0; k < count; k++)
                UNROLLED for (int v = 0; v < 2; v++) largest[v] = LARGER(scores[k][v].all, largest[v]);
            UNROLLED for (int v = 0; v < 2; v++) {
                const floats shift = shift_of(largest[v]);
                factors[v] = vector_exp(panel->max[v].all - shift);
                floats sum = 0;
                for (int k = 0; k < count; k++) sum += scores[k][v].all = vector_exp(scores[k][v].all - shift);
                panel->max[v].all = largest[v];
                panel->sum[v].all = panel->sum[v].all * factors[v] + sum;
            }

            ROLLED for (int d = 0; d < VALUE_SIZE; d += HEIGHT) {
                floats sums[HEIGHT][2];
                UNROLLED for (int i = 0; i < HEIGHT; i++)
                    UNROLLED for (int v = 0; v < 2; v++) sums[i][v] = panel->sums[d + i][v].all * factors[v];
                multiply(sums, (const float*)values + d, 1, VALUE_PITCH * LANES, scores, count);
                UNROLLED for (int i = 0; i < HEIGHT; i++)
                    UNROLLED for (int v = 0; v < 2; v++) panel->sums[d + i][v].all = sums[i][v];
            }
        }
    }
    ROLLED for (int p = 0; p < used; p++) store_panel(ARGS, tile, p * PANEL_ROWS, &panels[p]);
}
