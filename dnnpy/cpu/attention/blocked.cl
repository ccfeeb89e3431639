// Flash attention for a CPU. Rows run along the lanes of a vector, so the softmax needs no sum
// across lanes, and keys and values are used as they lie, an element at a time.
//
//   scores[key][rows]  = sum over d of    keys[key][d] * queries[d][rows]
//   sums[d][rows]     += sum over keys of values[key][d] * scores[key][rows]
//
// A panel is 2 vectors of rows. A block of TILE_KEYS keys is copied once, for all the tile's
// panels. Each product gives HEIGHT x 2 vectors at a time.
//
//   PACKING   1 to multiply in f32, or 2 for pairs of bf16 numbers; its header has the products

#include "cpu/attention/vectors.h"

#define PANEL_ROWS (2 * LANES)
#define PANELS (TILE_ROWS / PANEL_ROWS)
#define EACH_DOT UNROLLED for (int i = 0; i < HEIGHT; i++) UNROLLED for (int v = 0; v < 2; v++)

#if PACKING == 1
#include "cpu/attention/f32_products.h"
#else
#include "cpu/attention/bf16_products.h"
#endif
#if !AMX
#define configure_tiles()
#define release_tiles()
#endif

#define SUMS (CEIL_DIV(VALUE_VECTORS * LANES, HEIGHT) * HEIGHT)

typedef struct {
    Queries queries;
    Vector sums[SUMS][2];
    Vector max[2], sum[2], first[2], end[2];  // The last two hold ints: each row's range of keys.
} Panel;

INLINE void load_panel(PARAMS, Tile tile, int first_row, Panel* panel) {
    for (int v = 0; v < 2; v++) {
        for (int l = 0; l < LANES; l++) {
            const Row row = row_of(tile, first_row + v * LANES + l);
            panel->first[v].lanes[l] = as_float(row.keys.first);
            panel->end[v].lanes[l] = as_float(row.keys.end);
        }
        ROLLED for (int d = 0; d < PADDED_HEAD; d += LANES) {
            floats square[LANES];
            ROLLED for (int l = 0; l < LANES; l++) {
                const Row row = row_of(tile, first_row + v * LANES + l);
                square[l] = query_vector(ARGS, flat_head(row), row.token, d);
            }
            transpose(square);
            keep_queries(panel->queries, d, v, square);
        }
        for (int d = 0; d < SUMS; d++) panel->sums[d][v].all = 0;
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
    Block block;
    Vector scores[TILE_KEYS][2];
    const int used = CEIL_DIV(tile.rows, PANEL_ROWS);
    ROLLED for (int p = 0; p < used; p++) load_panel(ARGS, tile, p * PANEL_ROWS, &panels[p]);

    configure_tiles();
    for (idx first = tile.keys.first; first < tile.keys.end; first += TILE_KEYS) {
        load_block(ARGS, &block, tile, first);
        ROLLED for (int p = 0; p < used; p++) {
            Panel* panel = &panels[p];
            const int count = SMALLER(row_of(tile, (p + 1) * PANEL_ROWS - 1).keys.end - first, TILE_KEYS);
            if (count <= 0) continue;
            ROLLED for (int k = 0; k < count; k += HEIGHT) {
                floats dots[HEIGHT][2];
                multiply_keys(dots, &block, k, panel->queries);
                EACH_DOT scores[k + i][v].all = score_of(dots[i][v]);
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

            pack_weights(scores, count);
            ROLLED for (int d = 0; d < VALUE_SIZE; d += HEIGHT) {
                floats dots[HEIGHT][2];
                multiply_values(dots, &block, d, scores, count);
                EACH_DOT panel->sums[d + i][v].all = panel->sums[d + i][v].all * factors[v] + dots[i][v];
            }
        }
    }
    release_tiles();
    ROLLED for (int p = 0; p < used; p++) store_panel(ARGS, tile, p * PANEL_ROWS, &panels[p]);
    end_split(ARGS, tile);
}
