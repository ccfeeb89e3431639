// FlashAttention-3 on Hopper. One warpgroup loads, and two multiply 64 rows each.
//
//    warpgroup 0      keys and values --cp.async--> two rings of STAGES tiles, each tile with a
//                                                   `full` and an `empty` barrier
//    warpgroup 1      | S = Q K^T, O += P V |       softmax       | S = Q K^T, O += P V |
//    warpgroup 2      |       softmax       | S = Q K^T, O += P V |       softmax       |
//                                                                                  time -->
//
// While one works on its softmax, the other has the tensor cores. Each starts the scores of one tile of
// keys together with the values of the tile before. Barriers that enforce the turns gained nothing.

#include "_codegen/include/attention/combine.h"
#include "gpu/nvidia/hopper.h"
#include "gpu/nvidia/attention/fragments.h"
#include "gpu/nvidia/attention/wgmma_loader.h"

// Three warpgroups share 504 registers. The loader holds an address for each 16 keys of a tile.
#if TILE_KEYS > 64
#define LOADING_REGISTERS 56
#define SUMMING_REGISTERS 224
#else
#define LOADING_REGISTERS 40
#define SUMMING_REGISTERS 232
#endif

INLINE void start_scores(float* scores, uint queries, Ring ring) {
    const uint keys = matrix_descriptor(tile_address(key, ring));
    await_tile(full_barrier(key, ring), ring.phase);
    wgmma_fence();
    UNROLL for (int i = 0; i < HEAD_SIZE / 16; i++)
        wgmma_scores(scores, queries + (i / 4 * 64 * 128 + i % 4 * 32) / 16,
                     keys + (i / 4 * TILE_KEYS * 128 + i % 4 * 32) / 16, (uint)(i > 0));
    wgmma_commit();
}

INLINE void start_values(float* sums, const uint4* weights, Ring ring) {
    const uint values = matrix_descriptor(tile_address(value, ring));
    await_tile(full_barrier(value, ring), ring.phase);
    wgmma_fence();
    UNROLL for (int i = 0; i < TILE_KEYS / 16; i++)
        wgmma_values(sums, weights[i], values + (i / 4 * value_ATOMS * 64 * 128 + i % 4 * 2048) / 16, 1);
    wgmma_commit();
}

// The registers must be final before the fence, or the compiler serializes the wgmmas.
INLINE void pack_weights(uint4* weights, const float* scores) {
    UNROLL for (int i = 0; i < TILE_KEYS / 16; i++) {
        uint4 pairs = weight_fragment(scores, i);
        uint x = pairs.x, y = pairs.y, z = pairs.z, w = pairs.w;
        __asm__ volatile("" : "+r"(x), "+r"(y), "+r"(z), "+r"(w));
        weights[i] = (uint4)(x, y, z, w);
    }
}

INLINE void mainloop(PARAMS, float* sums, Softmax softmax[2], Tile tile, uint start, int warp) {
    const uint group = warp / 4, queries = matrix_descriptor(start + group * QUERY_BYTES);
    float scores[TILE_KEYS / 2] = {}, factors[2];
    uint4 weights[TILE_KEYS / 16];
    Ring keys = {start, 0, 0}, values = keys;
    idx first = tile.keys.first;

    pin(scores, TILE_KEYS / 2);
    start_scores(scores, queries, keys);
    wgmma_wait(0);
    pin(scores, TILE_KEYS / 2);
    signal(empty_barrier(key, keys));
    advance(&keys);
    mask_scores(ARGS, scores, tile, 16 * warp, first);
    weigh_scores(scores, softmax, factors);
    pack_weights(weights, scores);

    NO_UNROLL for (first += TILE_KEYS; first < tile.keys.end; first += TILE_KEYS) {
        pin(sums, VALUE_SIZE / 2);
        start_scores(scores, queries, keys);
        start_values(sums, weights, values);
        wgmma_wait(1);
        pin(scores, TILE_KEYS / 2);
        signal(empty_barrier(key, keys));
        advance(&keys);
        mask_scores(ARGS, scores, tile, 16 * warp, first);
        weigh_scores(scores, softmax, factors);
        pin(scores, TILE_KEYS / 2);
        wgmma_wait(0);
        pin(sums, VALUE_SIZE / 2);
        signal(empty_barrier(value, values));
        advance(&values);
        pack_weights(weights, scores);
        rescale_sums(sums, factors);
    }

    pin(sums, VALUE_SIZE / 2);
    start_values(sums, weights, values);
    wgmma_wait(0);
    pin(sums, VALUE_SIZE / 2);
}

kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void attention(PARAMS) {
    SHARED_ARRAY(uchar, shared, SHARED_BYTES, 1024);
    const Tile tile = tile_of_group(ARGS, get_group_id(0));
    if (!has_work(tile)) return;
    const int warp = warp_index() - 4;
    const uint start = uniform(shared_address(shared));
    if (warp == 0) make_barriers(start);
    barrier(CLK_LOCAL_MEM_FENCE);

    if (warp < 0) {
        release_registers(LOADING_REGISTERS);
        load_cache(ARGS, tile, start);
    } else {
        claim_registers(SUMMING_REGISTERS);
        float sums[VALUE_SIZE / 2] = {};
        Softmax softmax[2] = {EMPTY_SOFTMAX, EMPTY_SOFTMAX};
        if (tile.keys.first < tile.keys.end) {
            load_queries(ARGS, tile, shared, warp / 4);
            mainloop(ARGS, sums, softmax, tile, start, warp);
        }
        // Worked out again, so that what only the stores need takes no registers in the loop.
        store_rows(ARGS, sums, softmax, tile_of_group(ARGS, uniform(get_group_id(0))), 16 * warp);
    }
}
