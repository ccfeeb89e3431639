// FlashAttention-2 on mma.sync. The warps divide a tile's rows, and share its keys and values.
//
//               shared memory          registers                  registers
//              | Q: HEAD_SIZE |    | S: TILE_KEYS |           | O: VALUE_SIZE |
//   warp 0     |  16 rows     |    |              |           |               |
//              |  16 rows     | K^T|              | softmax V |               |      ROW_BLOCKS = 2
//   warp 1     |  16 rows     | -> |              |  ------>  |               |
//              |  16 rows     |    |              |           |               |
//
// The values load during the first product, and the next keys during the second. For decoding, a
// work-group is one warp, and many of them split the keys.

#include "gpu/nvidia/attention/fragments.h"
#include "gpu/nvidia/attention/cache_loads.h"

#define FOR_ROW_BLOCKS(m) UNROLL for (int m = 0; m < ROW_BLOCKS; m++)

kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void attention(PARAMS) {
    SHARED_ARRAY(uint4, shared, SHARED_CHUNKS, 16);
    const Tile tile = tile_of_group(ARGS, get_group_id(0));
    if (!has_work(tile)) return;
    const uint thread = get_local_id(0), lane = thread % 32;
    const int warp_row = thread / 32 * 16 * ROW_BLOCKS;

#if COPIES_ASYNC
    idx pages[PASSES];
#else
    key_stage keys;
    value_stage values;
#endif
    if (tile.keys.first < tile.keys.end) {
#if COPIES_ASYNC
        LOOK_AHEAD(tile.keys.first);
        COPY(key, tile.keys.first)
#else
        FETCH(keys, values, tile.keys.first)
#endif
    }
    UNROLL for (int r = 0; r < TILE_ROWS; r += PASS_KEYS) {
        const Row row = row_of(tile, r + own_key(0));
        FOR_OWN_CHUNKS(key, c)
            shared[(r + own_key(0)) * key_PITCH + own_chunk(c)] =
                query_get_words(flat_head(row), row.token, 8 * own_chunk(c));
    }

    // Where this lane points ldmatrix in the first 16 x 16 block of each.
    const uint base = shared_address(shared);
    const uint q_rows = base + 16 * ((warp_row + lane % 16) * key_PITCH + lane / 16);
    const uint k_rows = base + 16 * (key_START + (lane % 8 + lane / 16 * 8) * key_PITCH + lane / 8 % 2);
    const uint v_rows = base + 16 * (value_START + lane % 16 * value_PITCH + lane / 16);

    float sums[ROW_BLOCKS][VALUE_SIZE / 2];
    Softmax softmax[ROW_BLOCKS][2];
    FOR_ROW_BLOCKS(m) {
        softmax[m][0] = softmax[m][1] = EMPTY_SOFTMAX;
        UNROLL for (int i = 0; i < VALUE_SIZE / 2; i++) sums[m][i] = 0;
    }

    NO_UNROLL for (idx first = tile.keys.first; first < tile.keys.end; first += TILE_KEYS) {
        const bool has_next = first + TILE_KEYS < tile.keys.end;
#if COPIES_ASYNC
        wait_copies(0);
        barrier(CLK_LOCAL_MEM_FENCE);
        COPY(value, first)
        LOOK_AHEAD(first + TILE_KEYS);
#else
        barrier(CLK_LOCAL_MEM_FENCE);
        DEQUANTIZE(key, keys);
        DEQUANTIZE(value, values);
        if (has_next) FETCH(keys, values, first + TILE_KEYS)
        barrier(CLK_LOCAL_MEM_FENCE);
#endif

        float scores[ROW_BLOCKS][TILE_KEYS / 2];
        FOR_ROW_BLOCKS(m) UNROLL for (int i = 0; i < TILE_KEYS / 2; i++) scores[m][i] = 0;
        UNROLL for (int c = 0; c < key_CHUNKS; c += 2) {
            uint4 q[ROW_BLOCKS];
            FOR_ROW_BLOCKS(m) q[m] = load_matrices(q_rows + 16 * (16 * m * key_PITCH + c));
            UNROLL for (int j = 0; j < TILE_KEYS / 8; j += 2) {
                const uint4 k = load_matrices(k_rows + 16 * (8 * j * key_PITCH + c));
                FOR_ROW_BLOCKS(m) {
                    mma(scores[m] + 4 * j, q[m], k.x, k.y);
                    mma(scores[m] + 4 * j + 4, q[m], k.z, k.w);
                }
            }
        }
#if COPIES_ASYNC
        wait_copies(0);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (has_next) COPY(key, first + TILE_KEYS)
#endif

        FOR_ROW_BLOCKS(m) mask_scores(ARGS, scores[m], tile, warp_row + 16 * m, first);
        FOR_ROW_BLOCKS(m) {
            float factors[2];
            weigh_scores(scores[m], softmax[m], factors);
            rescale_sums(sums[m], factors);
        }

        UNROLL for (int j = 0; j < TILE_KEYS / 8; j += 2) {
            uint4 weights[ROW_BLOCKS];
            FOR_ROW_BLOCKS(m) weights[m] = weight_fragment(scores[m], j / 2);
            UNROLL for (int n = 0; n < value_CHUNKS; n += 2) {
                const uint4 v = load_matrices_transposed(v_rows + 16 * (8 * j * value_PITCH + n));
                FOR_ROW_BLOCKS(m) {
                    mma(sums[m] + 4 * n, weights[m], v.x, v.y);
                    mma(sums[m] + 4 * n + 4, weights[m], v.z, v.w);
                }
            }
        }
    }

    // Worked out again, so that what only the stores need takes no registers in the loop.
    const Tile finished = tile_of_group(ARGS, uniform(get_group_id(0)));
    FOR_ROW_BLOCKS(m) store_rows(ARGS, sums[m], softmax[m], finished, warp_row + 16 * m);
}
