// Hopper's gemm. One work-group stays on each multiprocessor and walks over tiles (tile_order.h).
//
//    warp 0        copies tiles of src and weights --+
//    warps 1..3    prepare scales and zero points  --+--> a ring of STAGES stages, TILE_K deep
//                                                    |    `full` and `empty` barriers guard each
//    warps 4..     GROUPS warpgroups multiply     <--+    and then finish the tile (tile_output.h)
//
// Dense: each warpgroup takes 64 rows of the tile; both operands come from shared memory.
// PACKED: each takes 64 or 128 columns, and dequantizes them into registers while its last wgmma runs.
//
// The copy engine reads operand A (src) and B (weights) as lines of bytes: X_LINE_BYTES apart, with
// K along the line unless X_TRANSPOSED. It supplies zeros beyond M, N and K.

#include "gpu/nvidia/hopper.h"
#include "gpu/nvidia/tile_order.h"

#define WARPS (4 * GROUPS)
#define A_BYTES (TILE_M * TILE_K * ELEMENT_BYTES)
#if PACKED
#define WARP_N (TILE_N / WARPS)
#include "gpu/nvidia/fragments_packed.h"
#include "gpu/nvidia/shared_factors.h"
#define B_BYTES (TILE_N / 32 * STRIP_BYTES)
#else
#define WARP_M 16
#define WARP_N TILE_N
#include "gpu/nvidia/fragments_dense.h"
#define B_BYTES (TILE_N * 128)
#define FACTOR_BYTES 0
#endif
#include "gpu/nvidia/tile_output.h"

#define STAGE_BYTES (A_BYTES + B_BYTES + (FACTOR_BYTES + 1023) / 1024 * 1024)
#define SUM_COUNT (TILE_M * TILE_N / (32 * WARPS))

// A place in the ring. Barriers follow the stages and the staging area.
typedef struct {
    uint start, stage, lap;
} Ring;
#define stage_address(ring) ((ring).start + (ring).stage * STAGE_BYTES)
#define full_barrier(ring) ((ring).start + STAGES * STAGE_BYTES + WARPS * 4096 + (ring).stage * 16)
#define empty_barrier(ring) (full_barrier(ring) + 8)

INLINE void advance(Ring* ring) {
    if (++ring->stage == STAGES) {
        ring->stage = 0;
        ring->lap ^= 1;
    }
}

INLINE void signal(uint address) {
    if (get_local_id(0) % 32 == 0) barrier_arrive(address);
}

#define FOR_EACH_WORK(index) \
    NO_UNROLL for (int index = get_group_id(0); index < WORK_COUNT; index += get_num_groups(0))

INLINE void make_dense_map(global void* map, local uint* draft, global const void* tensor,
                           bool transposed, int extent, int k, long line_bytes, int tile) {
    const uint3 extents = transposed ? (uint3)(extent * ELEMENT_BYTES, k, 1) : (uint3)(k * ELEMENT_BYTES, extent, 1);
    make_tensor_map(map, draft, tensor, extents, (ulong2)(line_bytes, 16), (uint3)(128, transposed ? 64 : tile, 1));
}

INLINE void copy_operands(PARAMS, Ring ring, global const uchar* maps) {
    FOR_EACH_WORK(index) {
        const Work work = find_work(ARGS, index);
        const int a_matrix = A_MATRIX_BYTES(work.b) / 16, b_matrix = B_MATRIX_BYTES(work.b) / 16;
        NO_UNROLL for (int step = work.first_step; step < work.end_step; step++, advance(&ring)) {
            const uint a = stage_address(ring), b = a + A_BYTES, full = full_barrier(ring);
            const int k = step * TILE_K;
            barrier_wait(empty_barrier(ring), ring.lap ^ 1);
            barrier_arrive_expecting(full, A_BYTES + B_BYTES);
#if PACKED
            copy_box(b, maps + 128, (int4)(0, step * (STRIP_BYTES / 128), work.n / 32, b_matrix), full);
#elif B_TRANSPOSED
            UNROLL for (int n = 0; n < TILE_N; n += 64)
                copy_box(b + n * 128, maps + 128, (int4)((work.n + n) * 2, k, 0, b_matrix), full);
#else
            copy_box(b, maps + 128, (int4)(step * 128, work.n, 0, b_matrix), full);
#endif
#if A_TRANSPOSED
            UNROLL for (int m = 0; m < TILE_M; m += 64)
                copy_box(a + m * 128, maps, (int4)((work.m + m) * 2, k, 0, a_matrix), full);
#else
            UNROLL for (int byte = 0; byte < TILE_K * ELEMENT_BYTES; byte += 128)
                copy_box(a + byte * TILE_M, maps, (int4)(k * ELEMENT_BYTES + byte, work.m, 0, a_matrix), full);
#endif
        }
    }
}

#if PACKED
#if STAGES < 3
#error "a warp of prepare_factors could run two laps ahead, which a barrier's parity cannot show"
#endif

// Three warps take turns, so that three stages' loads are in flight.
INLINE void prepare_factors(PARAMS, Ring ring, local uchar* stages, int turn) {
    const int lane = get_local_id(0) % 32;
    FOR_EACH_WORK(index) {
        const Work work = find_work(ARGS, index);
        NO_UNROLL for (int step = work.first_step; step < work.end_step; step++, advance(&ring)) {
            turn = turn == 2 ? 0 : turn + 1;
            if (turn) continue;
            local uchar* factors = stages + ring.stage * STAGE_BYTES + A_BYTES + B_BYTES;
            NO_UNROLL for (int i = lane; i < CEIL_DIV(PIECES * TILE_N, 256) * 32; i += 32) {
                const int piece = i / (TILE_N / 8), column = i % (TILE_N / 8) * 8;
                const uint16 words = find_factors(ARGS, work.b, step * TILE_K + piece * PIECE * 32, work.n + column);
                barrier_wait(empty_barrier(ring), ring.lap ^ 1);
                if (piece < PIECES) store_factors(factors, piece, column, words);
            }
            sync_warp();
            signal(full_barrier(ring));
        }
    }
}

// How many units are multiplied in one group of wgmmas. A stage needs two groups at least, since the
// registers of one are being read while the next is dequantized.
#define BURST (ROWS == 1 && UNITS >= 4 ? 2 : 1)

// `previous` is the empty barrier of the stage before, or 0.
INLINE void multiply_stage(sum_t* sums, Ring ring, local uchar* stages, int warp, uint previous) {
    const uint tokens = matrix_descriptor(stage_address(ring));
    uint8 words[UNITS], factors;
    UNROLL for (int u = 0; u < UNITS; u++) words[u] = load_unit(stage_address(ring) + A_BYTES, warp, u);
    UNROLL for (int first = 0; first < UNITS; first += BURST) {
        uint4 weights[BURST * 2 * ROWS];
        UNROLL for (int i = 0; i < BURST * 2 * ROWS; i++) {
            const int u = first + i / (2 * ROWS);
            if (i % (2 * ROWS) == 0 && u % PIECE == 0)
                factors = load_factors(stages + ring.stage * STAGE_BYTES + A_BYTES + B_BYTES, u / PIECE, warp);
            weights[i] = dequantize(words[u], factors, i % ROWS, i / ROWS % 2);
            // Finished before the fence, or the compiler serializes the wgmmas.
            __asm__ volatile("" :: "r"(weights[i].x), "r"(weights[i].y), "r"(weights[i].z), "r"(weights[i].w));
        }
        wgmma_fence();
        UNROLL for (int i = 0; i < BURST * 2 * ROWS; i++) {
            const int byte = first * 64 + i / ROWS * 32;
            wgmma(sums + i % ROWS * TILE_M / 2, weights[i], tokens + (byte / 128 * TILE_M * 128 + byte % 128) / 16);
        }
        wgmma_commit();
        wgmma_wait(1);
        if (first == 0 && previous) signal(previous);
    }
}
#else
INLINE void multiply_stage(sum_t* sums, Ring ring, local uchar* stages, int warp, uint previous) {
    const uint a = matrix_descriptor(stage_address(ring) + warp / 4 * 64 * 128);
    const uint b = matrix_descriptor(stage_address(ring) + A_BYTES);
    wgmma_fence();
    UNROLL for (int i = 0; i < 4; i++)
        wgmma(sums, a + i * (A_TRANSPOSED ? 2048 : 32) / 16, b + i * (B_TRANSPOSED ? 2048 : 32) / 16);
    wgmma_commit();
    wgmma_wait(1);
    if (previous) signal(previous);
}
#endif

INLINE void multiply_tiles(PARAMS, Ring ring, local uchar* stages, int warp) {
    FOR_EACH_WORK(index) {
        const Work work = find_work(ARGS, index);
        sum_t sums[SUM_COUNT];
        UNROLL for (int i = 0; i < SUM_COUNT; i++) sums[i] = 0;
        pin(sums, SUM_COUNT);
        uint previous = 0;
        int step = work.first_step;
        NO_UNROLL do {
            barrier_wait(full_barrier(ring), ring.lap);
            multiply_stage(sums, ring, stages, warp, previous);
            previous = empty_barrier(ring);
            advance(&ring);
        } while (++step < work.end_step);
        wgmma_wait(0);
        pin(sums, SUM_COUNT);
        signal(previous);
        finish_tile(ARGS, sums, stages + STAGES * STAGE_BYTES + warp * 4096, work, warp,
                    (int2)(work.m + (PACKED ? 0 : 16 * warp), work.n + (PACKED ? WARP_N * warp : 0)));
    }
}

kernel __attribute__((reqd_work_group_size(128 + 32 * WARPS, 1, 1))) void wgmma_gemm(PARAMS) {
    local uchar stages[STAGES * STAGE_BYTES + WARPS * 4096 + STAGES * 16] __attribute__((aligned(1024)));
    const int warp = warp_index();
    Ring ring = {shared_address(stages), 0, 0};
    global uchar* maps = maps_ptr + (-(size_t)maps_ptr & 127) + get_group_id(0) * 256;
    local uint* draft = (local uint*)(stages + STAGES * STAGE_BYTES) + 32 * warp;

    if (warp == 0) {
        make_dense_map(maps, draft, A_POINTER, A_TRANSPOSED, M, K, A_LINE_BYTES, TILE_M);
    } else if (warp == 1) {
#if PACKED
        const uint lines = CEIL_DIV(K, 32) * BLOCKS * 4;
        make_tensor_map(maps + 128, draft, weights_ptr, (uint3)(128, lines, CEIL_DIV(N, 32)),
                        (ulong2)(128, 128L * lines), (uint3)(128, STRIP_BYTES / 128, TILE_N / 32));
#else
        make_dense_map(maps + 128, draft, B_POINTER, B_TRANSPOSED, N, K, B_LINE_BYTES, TILE_N);
#endif
    } else if (warp == 2 && get_local_id(0) % 32 < STAGES) {
        const Ring mine = {ring.start, get_local_id(0) % 32, 0};
        barrier_init(full_barrier(mine), FACTOR_BYTES ? 2 : 1);
        barrier_init(empty_barrier(mine), WARPS);
        publish_barriers();
    }
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);

    if (warp < 4) {
#if GROUPS > 1
        release_registers(56);
#endif
        if (get_local_id(0) == 0) copy_operands(ARGS, ring, maps);
#if PACKED
        if (HAS_FACTORS && warp > 0) prepare_factors(ARGS, ring, stages, warp - 1);
#endif
    } else {
#if GROUPS > 1
        claim_registers(224);
#endif
        multiply_tiles(ARGS, ring, stages, warp - 4);
    }
}
