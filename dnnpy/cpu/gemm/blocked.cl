// The CPU gemm for any types and layouts: it copies blocks of both operands into the caches, and
// multiplies them from there. The tile and its parameters are in tile.h.
//
//                          PANEL
//                         +--+--+- - - - - -+
//                   DEPTH |  |  |  weights  |   each slice of the panel stays in L1
//                         +--+--+- - - - - -+
//              DEPTH
//            +-------+    +--+--------------+
//     HEIGHT |.......|    |##|              |   ## HEIGHT x WIDTH vectors of sums, in registers
//            |  src  |    +--+    sums      |
//     TILE_M | in L2 |    |                 |
//            +-------+    +-----------------+
//                                TILE_N
//
//   HEIGHT, WIDTH        the register tile, in rows and vectors
//   WEIGHTS_BY_COLUMNS   K is contiguous, so squares are loaded along it and transposed
//   PACKING              values in a 32-bit word: 1, or 2 or 4 for a dot-product instruction
//   ONE_BLOCK            K is at most DEPTH, so only one register tile's sums are kept
//   IN_PLACE             the weights are multiplied from where they lie, and no panel is filled
//   REQUESTS             cache lines of the next panel that each step requests; 0 if a panel is no run of memory
//
// The header for that packing gives `prepare_src`, `prepare_panel` and `multiply`.

#include "cpu/gemm/tile.h"

#define PANEL_AT(k, v) panel->slices[(v) / WIDTH][k][(v) % WIDTH]
#define EACH_VECTOR_OF_PANEL for (int v = 0; v < VECTORS; v++)
#define EACH_REGISTER \
    UNROLLED for (int m = 0; m < HEIGHT; m++) UNROLLED for (int v = 0; v < WIDTH; v++)

// The share of the next panel that one `multiply` requests, `pace` bytes for each row that it multiplies.
// Requested all at once, they would fill the queue of cache misses, and the multiplies would wait.
typedef struct { Bytes next; long pace; } Ahead;

INLINE void request_rows(Ahead* ahead, const int rows) {
    UNROLLED for (int i = 0; i < REQUESTS; i++) prefetch_to_level(ahead->next + 64 * i, 2);
    ahead->next += rows * ahead->pace;
}

#if PACKING == 1
#include "cpu/gemm/dequantized.h"
#else
#include "cpu/gemm/vnni_multiply.h"
#endif
#if !AMX
#define configure_tiles()
#define release_tiles()
#endif

// Without REQUESTS: part `part` of `parts` of a panel's weights, between two multiplies.
INLINE void request_panel(PARAMS, idx b, idx start, idx n, int part, int parts) {
    const int line = 512 / weights_bits;
    const int runs = WEIGHTS_BY_COLUMNS ? PANEL : NIBBLE_WORDS ? DEPTH / 8 : DEPTH;
    const int share = CEIL_DIV(runs, parts);
    ROLLED for (int run = part * share; run < SMALLER(part * share + share, runs); run++) {
        const long first = WEIGHTS_BY_COLUMNS ? weights_offset(b, start, n + run)
                                              : weights_offset(b, start + run * (DEPTH / runs), n);
        UNROLLED for (int i = 0; i < DEPTH * PANEL / runs; i += line)
            prefetch_to_level(address_of(weights, first + i), 2);
    }
}

// The same for a strip's next block of src, of which each panel requests some rows.
INLINE void request_src(PARAMS, Tile tile, int strip, idx start, int panel) {
    ROLLED for (int m = panel; m < HEIGHT; m += CEIL_DIV(tile.columns, PANEL))
        UNROLLED for (int i = 0; i < DEPTH; i += 512 / src_bits)
            prefetch_to_level(address_of(src, src_offset(tile.b, tile.m + strip + m, start) + i), 2);
}

INLINE void request_dst(PARAMS, Tile tile, int strip, int left) {
    ROLLED for (int m = 0; m < HEIGHT; m++)
        UNROLLED for (int i = 0; i < LANES * WIDTH; i += 512 / dst_bits)
            prefetch_to_level(address_of(dst, dst_offset(tile.b, tile.m + strip + m, (tile.n + left + i) >> GATED)), 1);
}

INLINE Tile part_of(Tile tile, int top, int left) {
    return (Tile){tile.b, tile.m + top, tile.n + left, SMALLER(HEIGHT, tile.rows - top), SMALLER(LANES * WIDTH, tile.columns - left)};
}

#define EACH_SUM UNROLLED for (int r = 0; r < HEIGHT; r++) UNROLLED for (int c = 0; c < WIDTH; c++)

CPU_KERNEL void gemm_blocked(PARAMS) {
    BlockRow src[MAX_M] CACHE_ALIGNED;
    SumsRow sums[ONE_BLOCK ? HEIGHT : MAX_M] CACHE_ALIGNED;
    Panel panel CACHE_ALIGNED;
    ENTER_TILE(tile);
    const int strips = CEIL_DIV(tile.rows, HEIGHT), padded_rows = strips * HEIGHT;
    const int parts = VECTORS / WIDTH * strips, pace = CEIL_DIV(PANEL * weights_bits / 8, parts);

    configure_tiles();
    // Loads start on a whole vector. An empty range gets one block too, which stores its zeros.
    const idx first_k = k_start(tile.b) / LANES * LANES, last_k = k_end(tile.b);
    ROLLED for (idx start = first_k; start < last_k || (RAGGED_K && start == first_k); start += DEPTH) {
        const int depth = SMALLER(DEPTH, last_k - start);
        prepare_src(ARGS, src, tile, padded_rows, start, depth);
        ROLLED for (int n = 0; n < tile.columns; n += PANEL) {
            prepare_panel(ARGS, &panel, tile.b, start, depth, tile.n + n);
            const bool is_last = n + PANEL >= tile.columns;
            const idx next_k = is_last ? start + DEPTH : start;
            const idx next_n = is_last ? tile.n : tile.n + n + PANEL;
            ROLLED for (int v = 0; v < VECTORS && n + LANES * v < tile.columns; v += WIDTH)
                ROLLED for (int s = 0; s < strips; s++) {
                    const int part = v / WIDTH * strips + s;
                    const Ahead ahead = {address_of(weights, weights_offset(tile.b, next_k, next_n)) + part * depth * pace, pace};
                    if (!IN_PLACE && !REQUESTS && next_k < last_k) request_panel(ARGS, tile.b, next_k, next_n, part, parts);
                    const int m = s * HEIGHT;
                    if ((PACKING == 1 || !IN_PLACE) && src_has_runs && !src_has_gaps && v == 0 && start + DEPTH < last_k)
                        request_src(ARGS, tile, m, start + DEPTH, n / PANEL);
                    const int left = n + LANES * v;
                    const bool finishes = start + depth == last_k;
                    if (finishes) request_dst(ARGS, tile, m, left);
                    SumsRow* own = ONE_BLOCK ? sums : sums + m;
                    const int vector = ONE_BLOCK ? 0 : left / LANES;
                    if (start == first_k) EACH_SUM own[r].vectors[vector + c] = 0;
                    multiply(ARGS, own, vector, src + m, &panel, v, depth, ahead);
                    if (finishes) store_sums(ARGS, own, vector, part_of(tile, m, left));
                }
        }
    }
    release_tiles();
}
