// What the first warpgroup of wgmma.cl does: it fills the ring.

INLINE void copy_stages(PARAMS, Ring* ring, global const uchar* maps, Work work) {
    const int a_matrix = A_MATRIX_BYTES(work.b) / 16, b_matrix = B_MATRIX_BYTES(work.b) / 16;
    NO_UNROLL for (int step = work.first_step; step < work.end_step; step++, advance(ring)) {
        const uint a = stage_address(*ring), b = a + A_BYTES, full = full_barrier(*ring);
        const int k = step * TILE_K;
        barrier_wait(empty_barrier(*ring), ring->lap ^ 1);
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

INLINE void copy_operands(PARAMS, Ring ring, global const uchar* maps) {
    FOR_EACH_WORK(index) {
        const Work work = find_work(ARGS, index);
        if (index == get_group_id(0)) {
            await_setup();
            acquire_map(maps);
            acquire_map(maps + 128);
        }
        if (get_local_id(0) == 0) copy_stages(ARGS, &ring, maps, work);
    }
}

#if PACKED
#if STAGES < 3
#error "a warp of prepare_factors could run two laps ahead, which a barrier's parity cannot show"
#endif

// In a round, each lane prepares 8 columns of a piece.
#define ROUNDS CEIL_DIV(PIECES * TILE_N, 256)
#define ROUNDS_AT_ONCE (!GATHERS_ROUNDS ? 1 : ROUNDS < 4 ? ROUNDS : 4)
#define round_piece(round) ((32 * (round) + lane) / (TILE_N / 8))
#define round_column(round) ((32 * (round) + lane) % (TILE_N / 8) * 8)

// Three warps take turns, so that three stages' loads are in flight.
INLINE void prepare_factors(PARAMS, Ring ring, int turn) {
    const int lane = get_local_id(0) % 32;
    FOR_EACH_WORK(index) {
        const Work work = find_work(ARGS, index);
        if (index == get_group_id(0)) await_setup();
        NO_UNROLL for (int step = work.first_step; step < work.end_step; step++, advance(&ring)) {
            turn = turn == 2 ? 0 : turn + 1;
            if (turn) continue;
            local uchar* factors = stage_factors(ring);
            NO_UNROLL for (int first = 0; first < ROUNDS; first += ROUNDS_AT_ONCE) {
                uint16 words[ROUNDS_AT_ONCE];
                UNROLL for (int i = 0; i < ROUNDS_AT_ONCE; i++)
                    words[i] = find_factors(ARGS, work.b, step * TILE_K + round_piece(first + i) * PIECE * 32,
                                            work.n + round_column(first + i));
                barrier_wait(empty_barrier(ring), ring.lap ^ 1);
                UNROLL for (int i = 0; i < ROUNDS_AT_ONCE; i++)
                    if (round_piece(first + i) < PIECES)
                        store_factors(factors, round_piece(first + i), round_column(first + i), words[i]);
            }
            sync_warp();
            signal(full_barrier(ring));
        }
    }
}
#endif
