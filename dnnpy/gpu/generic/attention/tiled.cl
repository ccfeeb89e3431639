// Flash attention through local memory. The tile's queries stay there, and each block of keys is
// followed by its values in the same buffer. The work-items form ROW_LANES rows of 8:
//
//             scores: TILE_KEYS keys       dst: chunks of 8 columns
//   row 0     | 0 1 .. 7  | 0 1 .. 7  |    | 0 1 .. 7  | 0 1 .. 7  |
//   row 1     | 8 9 .. 15 | 8 9 .. 15 |    | 8 9 .. 15 | 8 9 .. 15 |
//   ...
//   row 16    | 0 1 .. 7  | 0 1 .. 7  |    | 0 1 .. 7  | 0 1 .. 7  |
//
// The eight agree on a row's largest score at each block, and add up their sums only at the end.

#include "_codegen/include/attention/combine.h"
#include "_codegen/include/attention/paging.h"

#define ROW_LANES (THREADS / 8)
#define OWN_ROWS (TILE_ROWS / ROW_LANES)
#define OWN_KEYS (TILE_KEYS / 8)
#define OWN_CHUNKS CEIL_DIV(VALUE_CHUNKS, 8)
#define KEY_CHUNKS CEIL_DIV(HEAD_SIZE, 8)
// In float4. It is odd, to spread a column over the banks.
#define PITCH (2 * (KEY_CHUNKS > VALUE_CHUNKS ? KEY_CHUNKS : VALUE_CHUNKS) + 1)

#define FOR_OWN_ROWS(i, r) UNROLL for (int i = 0, r = row_lane; i < OWN_ROWS; i++, r += ROW_LANES)

// A chunk's halves lie `chunks` apart, so that neighbouring work-items use neighbouring banks.
#define LOAD_BLOCK(read, chunks)                                                  \
    FOR_SHARE(at, TILE_KEYS * chunks) {                                           \
        const int k = at / chunks, c = at % chunks;                               \
        const Slot slot = slot_of(ARGS, tile, first + k);                         \
        const float8 x = read(ARGS, flat_page(tile, slot), slot.index, c * 8);    \
        block[k][c] = x.lo, block[k][c + chunks] = x.hi;                          \
    }                                                                             \
    barrier(CLK_LOCAL_MEM_FENCE)

kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void attention(PARAMS) {
    local float4 queries[TILE_ROWS][2 * KEY_CHUNKS + 1], block[TILE_KEYS][PITCH];
    local float weights[TILE_ROWS][TILE_KEYS + 1], by_lane[TILE_ROWS][8];
    const Tile tile = tile_of_group(ARGS, get_group_id(0));
    if (may_leave(tile)) return;
    const int item = get_local_id(0), lane = item & 7, row_lane = item >> 3;

    FOR_SHARE(at, TILE_ROWS * KEY_CHUNKS) {
        const int r = at / KEY_CHUNKS, c = at % KEY_CHUNKS;
        const Row row = row_of(tile, r);
        const float8 x = has_work(tile) ? read_query(ARGS, flat_head(row), row.token, c * 8) : 0;
        queries[r][c] = x.lo, queries[r][c + KEY_CHUNKS] = x.hi;
    }
    Softmax softmax[OWN_ROWS];
    float8 sums[OWN_ROWS][OWN_CHUNKS];
    FOR_OWN_ROWS(i, r) {
        softmax[i] = EMPTY_SOFTMAX;
        UNROLL for (int c = 0; c < OWN_CHUNKS; c++) sums[i][c] = 0;
    }

    for (idx first = tile.keys.first; first < tile.keys.end; first += TILE_KEYS) {
        LOAD_BLOCK(read_key, KEY_CHUNKS);
        float scores[OWN_ROWS][OWN_KEYS] = {{0}};
        for (int d = 0; d < 2 * KEY_CHUNKS; d++)
            FOR_OWN_ROWS(i, r) UNROLL for (int j = 0; j < OWN_KEYS; j++) {
                const float4 q = queries[r][d], k = block[lane + 8 * j][d];
                scores[i][j] = scores[i][j] + q.x * k.x + q.y * k.y + q.z * k.z + q.w * k.w;
            }
        FOR_OWN_ROWS(i, r) {
            float largest = -INFINITY;
            UNROLL for (int j = 0; j < OWN_KEYS; j++) {
                scores[i][j] = masked_score(ARGS, row_of(tile, r), first + lane + 8 * j, scores[i][j]);
                largest = fmax(largest, scores[i][j]);
            }
            by_lane[r][lane] = largest;
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        FOR_OWN_ROWS(i, r) {
            float largest = -INFINITY;
            UNROLL for (int l = 0; l < 8; l++) largest = fmax(largest, by_lane[r][l]);
            const float factor = raise_max(&softmax[i], largest);
            UNROLL for (int c = 0; c < OWN_CHUNKS; c++) sums[i][c] *= factor;
            UNROLL for (int j = 0; j < OWN_KEYS; j++)
                softmax[i].sum += weights[r][lane + 8 * j] = weight_of(softmax[i], scores[i][j]);
        }
        LOAD_BLOCK(read_value, VALUE_CHUNKS);
        for (int k = 0; k < TILE_KEYS; k++)
            UNROLL for (int c = 0; c < OWN_CHUNKS; c++) {
                const int chunk = min(lane + 8 * c, VALUE_CHUNKS - 1);
                const float8 value = (float8)(block[k][chunk], block[k][chunk + VALUE_CHUNKS]);
                FOR_OWN_ROWS(i, r) sums[i][c] += weights[r][k] * value;
            }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    FOR_OWN_ROWS(i, r) by_lane[r][lane] = softmax[i].sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    FOR_OWN_ROWS(i, r) {
        softmax[i].sum = 0;
        UNROLL for (int l = 0; l < 8; l++) softmax[i].sum += by_lane[r][l];
        UNROLL for (int c = 0; c < OWN_CHUNKS; c++)
            store_split(ARGS, tile, r, (lane + 8 * c) * 8, (Partial){sums[i][c], softmax[i]});
    }
}
