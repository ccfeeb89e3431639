// The main loop of wgmma.cl for packed weights and 8-bit tokens. The tensor cores sum one group along K, and
// then it is scaled: the first WGMMA_N tokens while any others are still being multiplied.

#define GROUP_UNITS (GROUP_K / 32)
typedef struct {
    uint4 words[GROUP_UNITS];
    uint8 scales;
} Group;

INLINE Group load_group(Ring ring, int warp, int group) {
    Group loaded = {.scales = load_scales(stage_scales(ring), group, warp)};
    UNROLL for (int u = 0; u < GROUP_UNITS; u++)
        loaded.words[u] = load_unit(stage_address(ring) + A_BYTES, warp, group * GROUP_UNITS + u).lo;
    return loaded;
}

INLINE void start_products(product_t* products, const Group* group, uint tokens, int first_byte) {
    uint4 weights[GROUP_UNITS];
    UNROLL for (int u = 0; u < GROUP_UNITS; u++) {
        const uint4 w = weights[u] = dequantize((uint8)(group->words[u], (uint4)0), group->scales, 0, 0);
        // Finished before the fence, or the compiler serializes the wgmmas.
        __asm__ volatile("" :: "r"(w.x), "r"(w.y), "r"(w.z), "r"(w.w));
    }
    wgmma_fence();
    UNROLL for (int m = 0; m < TILE_M; m += WGMMA_N) {
        UNROLL for (int u = 0; u < GROUP_UNITS; u++) {
            const int byte = first_byte + 32 * u;
            wgmma(products + m / 2, weights[u], tokens + ((byte / 128 * TILE_M + m) * 128 + byte % 128) / 16, (uint)(u > 0));
        }
        wgmma_commit();
    }
}

INLINE void scale_products(PARAMS, sum_t* sums, product_t* products, uint4 scales, Work work, int k, int m) {
    pin_products(products + m / 2, WGMMA_N / 2);
    add_group(ARGS, sums, products, scales, work, k, m / 2, (m + WGMMA_N) / 2);
}

INLINE void mainloop(PARAMS, sum_t* sums, Ring* ring, Work work, int warp) {
    product_t products[TILE_M / 2] = {};
    barrier_wait(full_barrier(*ring), ring->phase);
    Group group = load_group(*ring, warp, 0);
    int step = work.first_step;
    NO_UNROLL do {
        const uint tokens = matrix_descriptor(stage_address(*ring)), empty = empty_barrier(*ring);
        UNROLL for (int g = 0; g < SCALE_GROUPS; g++) {
            const bool ends_stage = g + 1 == SCALE_GROUPS;
            const int k = step * TILE_K + g * GROUP_K;
            const uint4 scales = group.scales.lo;
            start_products(products, &group, tokens, g * GROUP_K);
            if (ends_stage) {
                advance(ring);
                if (step + 1 < work.end_step) barrier_wait(full_barrier(*ring), ring->phase);
            }
#if WGMMA_N < TILE_M
            wgmma_wait(1);
            scale_products(ARGS, sums, products, scales, work, k, 0);
            pin(sums, WGMMA_N / 2);
#endif
            wgmma_wait(0);
            if (ends_stage) signal(empty);
            group = load_group(*ring, warp, ends_stage ? 0 : g + 1);  // After the last step, it is dropped.
            scale_products(ARGS, sums, products, scales, work, k, TILE_M - WGMMA_N);
        }
    } while (++step < work.end_step);
    // Otherwise the assembler moves every sum, in every stage, to where the epilogue wants it.
    UNROLL for (int i = 0; i < SUM_COUNT; i++) sums[i] += 0;
}
