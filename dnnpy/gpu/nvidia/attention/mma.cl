// FlashAttention-2 on mma.sync. The warps divide a tile's rows and share its keys and values, so a
// row's softmax never leaves one quad of lanes.
//
//               shared memory          registers                  registers
//              | Q: HEAD_SIZE |    | S: TILE_KEYS |           | O: VALUE_SIZE |
//   warp 0     |  16 rows     |    |              |           |               |
//              |  16 rows     | K^T|              | softmax V |               |      ROW_BLOCKS = 2
//   warp 1     |  16 rows     | -> |              |  ------>  |               |
//              |  16 rows     |    |              |           |               |
//
// The accumulators of S have the layout of an A operand, so the weights go on to the second product
// from registers. The values load during the first product, and the next keys during the second.
// For decoding, a work-group is one warp, and many of them split the keys.

#include "_codegen/include/attention/combine.h"
#include "gpu/nvidia/attention/cache_loads.h"

#define KEY_BLOCKS (TILE_KEYS / 8)
// With RAW_SCORES the dot products stand for the scores, and SCALE joins the exponent's factor.
#define SCORE_UNIT (RAW_SCORES ? SCALE : 1.0f)
#define exp_of_score(x) fast_exp2((x) * (SCORE_UNIT * M_LOG2E_F))

// Of each block m of 16 rows, a lane holds two: lane / 4 and lane / 4 + 8, for h = 0 and 1.
#define FOR_ROW_BLOCKS(m) UNROLL for (int m = 0; m < ROW_BLOCKS; m++)
#define FOR_OWN_ROWS(m, h) FOR_ROW_BLOCKS(m) UNROLL for (int h = 0; h < 2; h++)
#define own_row(m, h) (warp_row + 16 * (m) + 8 * (h) + (int)(lane / 4))
#define FOR_OWN_SCORES(j, e) UNROLL for (int j = 0; j < KEY_BLOCKS; j++) UNROLL for (int e = 0; e < 2; e++)

// Lane t of a quad gives pair t of four blocks of 8 columns, and gets all of block t.
INLINE float8 transposed_in_quad(float2 pairs[4], uint lane) {
    UNROLL for (int distance = 1; distance <= 2; distance *= 2)
        UNROLL for (int i = 0; i < 4; i++)
            if (!(i & distance)) {
                const bool is_upper = lane & distance;
                const float2 low = pairs[i], high = pairs[i + distance], given = is_upper ? low : high;
                const float2 taken = (float2)(shuffle_xor(given.x, distance), shuffle_xor(given.y, distance));
                pairs[i] = is_upper ? taken : low;
                pairs[i + distance] = is_upper ? high : taken;
            }
    return (float8)(pairs[0], pairs[1], pairs[2], pairs[3]);
}

kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void attention(PARAMS) {
    local uint4 shared[SHARED_CHUNKS];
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

    float sums[ROW_BLOCKS][value_CHUNKS][4];
    Softmax softmax[ROW_BLOCKS][2];  // Each lane sums the weights of its own keys.
    FOR_OWN_ROWS(m, h) {
        softmax[m][h] = EMPTY_SOFTMAX;
        UNROLL for (int n = 0; n < value_CHUNKS; n++) sums[m][n][2 * h] = sums[m][n][2 * h + 1] = 0;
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

        float scores[ROW_BLOCKS][KEY_BLOCKS][4];
        FOR_OWN_ROWS(m, h) FOR_OWN_SCORES(j, e) scores[m][j][2 * h + e] = 0;
        UNROLL for (int c = 0; c < key_CHUNKS; c += 2) {
            uint4 q[ROW_BLOCKS];
            FOR_ROW_BLOCKS(m) q[m] = load_matrices(q_rows + 16 * (16 * m * key_PITCH + c));
            UNROLL for (int j = 0; j < KEY_BLOCKS; j += 2) {
                const uint4 k = load_matrices(k_rows + 16 * (8 * j * key_PITCH + c));
                FOR_ROW_BLOCKS(m) {
                    mma(scores[m][j], q[m], k.x, k.y);
                    mma(scores[m][j + 1], q[m], k.z, k.w);
                }
            }
        }
#if COPIES_ASYNC
        wait_copies(0);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (has_next) COPY(key, first + TILE_KEYS)
#endif

        if (!RAW_SCORES)
            FOR_OWN_ROWS(m, h) FOR_OWN_SCORES(j, e) scores[m][j][2 * h + e] = score_of(scores[m][j][2 * h + e]);
        if (!is_unmasked(tile, first)) {
            const int lane = fresh_thread() % 32;
            FOR_OWN_ROWS(m, h) {
                const Row row = row_of(tile, own_row(m, h));
                FOR_OWN_SCORES(j, e) {
                    const float bias = bias_of(ARGS, row, first + lane % 4 * 2 + 8 * j + e);
                    scores[m][j][2 * h + e] = with_bias(scores[m][j][2 * h + e], bias);
                }
            }
        }

        FOR_OWN_ROWS(m, h) {
            float largest = softmax[m][h].max;
            FOR_OWN_SCORES(j, e) largest = fmax(largest, scores[m][j][2 * h + e]);
            largest = fmax(largest, shuffle_xor(largest, 1));
            largest = fmax(largest, shuffle_xor(largest, 2));
            const float shift = shift_of(largest), factor = exp_of_score(softmax[m][h].max - shift);
            softmax[m][h].max = largest;
            softmax[m][h].sum *= factor;
            FOR_OWN_SCORES(j, e)
                softmax[m][h].sum += scores[m][j][2 * h + e] = exp_of_score(scores[m][j][2 * h + e] - shift);
            UNROLL for (int n = 0; n < value_CHUNKS; n++) sums[m][n][2 * h] *= factor, sums[m][n][2 * h + 1] *= factor;
        }

        UNROLL for (int j = 0; j < KEY_BLOCKS; j += 2) {
            uint4 weights[ROW_BLOCKS];
            FOR_ROW_BLOCKS(m)
                weights[m] = (uint4)(make_pair(scores[m][j][0], scores[m][j][1]),
                                     make_pair(scores[m][j][2], scores[m][j][3]),
                                     make_pair(scores[m][j + 1][0], scores[m][j + 1][1]),
                                     make_pair(scores[m][j + 1][2], scores[m][j + 1][3]));
            UNROLL for (int n = 0; n < value_CHUNKS; n += 2) {
                const uint4 v = load_matrices_transposed(v_rows + 16 * (8 * j * value_PITCH + n));
                FOR_ROW_BLOCKS(m) {
                    mma(sums[m][n], weights[m], v.x, v.y);
                    mma(sums[m][n + 1], weights[m], v.z, v.w);
                }
            }
        }
    }

    // Worked out again, so that what only the stores need takes no registers in the loop.
    const Tile finished = tile_of_group(ARGS, uniform(get_group_id(0)));
    FOR_OWN_ROWS(m, h) {
        Softmax whole = {softmax[m][h].max * SCORE_UNIT, softmax[m][h].sum};
        whole.sum += shuffle_xor(whole.sum, 1);
        whole.sum += shuffle_xor(whole.sum, 2);
        UNROLL for (int n = 0; n < value_CHUNKS; n += 4) {
            float2 pairs[4];
            UNROLL for (int i = 0; i < 4; i++) {
                const int chunk = (n + i) % value_CHUNKS;  // Those past the last are not stored.
                pairs[i] = (float2)(sums[m][chunk][2 * h], sums[m][chunk][2 * h + 1]);
            }
            const Partial partial = {transposed_in_quad(pairs, lane), whole};
            store_split(ARGS, finished, own_row(m, h), 8 * (n + lane % 4), partial);
        }
    }
}
