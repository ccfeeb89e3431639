// The loader of wgmma.cl: how its first warpgroup fills the ring, and the tensor maps by which it copies.
//
// The copy engine reads operand A (src) and B (weights) as lines of bytes: X_LINE_BYTES apart, with
// K along the line unless X_TRANSPOSED. It supplies zeros beyond K.

// The copy engine takes several times longer to make up a line of zeros than to copy one. So a tile at
// the edge of M or N copies only what exists, by a map with a smaller box, or by fewer boxes where
// the operand is transposed. The rest of the stage keeps what it held, which reaches only dropped sums.
enum { A_MAP, B_MAP, A_EDGE_MAP, B_EDGE_MAP };
#define A_GRAIN (A_TRANSPOSED ? 64 : 1)
#define B_GRAIN (PACKED ? 32 : B_TRANSPOSED ? 64 : 1)
#if HAS_offsets  // A tile may start at any row, so no one box fits the edge.
#define copied_rows(m) TILE_M
#else
#define copied_rows(m) min(TILE_M, CEIL_DIV(M - (m), A_GRAIN) * A_GRAIN)
#endif
#define copied_columns(n) min(TILE_N, CEIL_DIV(N - (n), B_GRAIN) * B_GRAIN)
#define a_map(rows) (!A_TRANSPOSED && (rows) < TILE_M ? A_EDGE_MAP : A_MAP)
#define b_map(columns) ((PACKED || !B_TRANSPOSED) && (columns) < TILE_N ? B_EDGE_MAP : B_MAP)

INLINE void make_dense_map(global void* map, local uint* draft, global const void* tensor,
                           bool transposed, int extent, int k, long line_bytes, int lines) {
    const uint3 extents = transposed ? (uint3)(extent * ELEMENT_BYTES, k, 1) : (uint3)(k * ELEMENT_BYTES, extent, 1);
    make_tensor_map(map, draft, tensor, extents, (ulong2)(line_bytes, 16), (uint3)(128, transposed ? 64 : lines, 1));
}

// A whole warp makes map number `which`, unless no tile needs it.
INLINE void make_map(PARAMS, global uchar* maps, local uint* draft, int which) {
    const int rows = which == A_MAP ? TILE_M : copied_rows((TILES_M - 1) * TILE_M);
    const int columns = which == B_MAP ? TILE_N : copied_columns((TILES_N - 1) * TILE_N);
    if (which % 2 == A_MAP) {
        if (which == a_map(rows) && !src_has_gaps)
            make_dense_map(maps + 128 * which, draft, A_POINTER, A_TRANSPOSED, M, K, A_LINE_BYTES, rows);
    } else if (which == b_map(columns)) {
#if PACKED
        const uint lines = CEIL_DIV(K, 32) * BLOCKS * 4;
        make_tensor_map(maps + 128 * which, draft, weights_ptr, (uint3)(128, lines, CEIL_DIV(N, 32)),
                        (ulong2)(128, 128L * lines), (uint3)(128, STRIP_BYTES / 128, columns / 32));
#else
        make_dense_map(maps + 128 * which, draft, B_POINTER, B_TRANSPOSED, N, K, B_LINE_BYTES, columns);
#endif
    }
}

// `acquired` has a bit for each map that was used before.
INLINE global const uchar* use_map(global const uchar* maps, int which, uint* acquired) {
    if (!(*acquired >> which & 1)) acquire_map(maps + 128 * which);
    *acquired |= 1 << which;
    return maps + 128 * which;
}

INLINE void copy_src(uint to, global const uchar* map, int matrix, int first, int rows, int step, uint full) {
    const int k = step * TILE_K;
#if A_TRANSPOSED
    UNROLL for (int m = 0; m < TILE_M; m += 64)
        if (m < rows) copy_box(to + m * 128, map, (int4)((first + m) * 2, k, 0, matrix), full);
#else
    UNROLL for (int byte = 0; byte < TILE_K * ELEMENT_BYTES; byte += 128)
        copy_box(to + byte * TILE_M, map, (int4)(k * ELEMENT_BYTES + byte, first, 0, matrix), full);
#endif
}

INLINE void copy_weights(uint to, global const uchar* map, int matrix, int first, int columns, int step, uint full) {
#if PACKED
    copy_box(to, map, (int4)(0, step * (STRIP_BYTES / 128), first / 32, matrix), full);
#elif B_TRANSPOSED
    UNROLL for (int n = 0; n < TILE_N; n += 64)
        if (n < columns) copy_box(to + n * 128, map, (int4)((first + n) * 2, step * TILE_K, 0, matrix), full);
#else
    copy_box(to, map, (int4)(step * 128, first, 0, matrix), full);
#endif
}

INLINE void copy_stages(PARAMS, Ring* ring, global const uchar* maps, uint* acquired, Work work) {
    const int a_matrix = A_MATRIX_BYTES(work.b) / 16, b_matrix = B_MATRIX_BYTES(work.b) / 16;
    const int rows = copied_rows(work.m), columns = copied_columns(work.n);
    global const uchar* from_a = use_map(maps, a_map(rows), acquired);
    global const uchar* from_b = use_map(maps, b_map(columns), acquired);
    NO_UNROLL for (int step = work.first_step; step < work.end_step; step++, advance(ring)) {
        const uint stage = stage_address(*ring), full = full_barrier(*ring);
        barrier_wait(empty_barrier(*ring), ring->phase ^ 1);
        barrier_arrive_expecting(full, A_BYTES / TILE_M * rows + B_BYTES / TILE_N * columns);
        copy_weights(stage + A_BYTES, from_b, b_matrix, work.n, columns, step, full);
        copy_src(stage, from_a, a_matrix, work.m, rows, step, full);
    }
}

INLINE void copy_operands(PARAMS, Ring ring, global const uchar* maps) {
    uint acquired = 0;
    FOR_EACH_WORK(index) {
        const Work work = find_work(ARGS, index, count);
        if (index == get_group_id(0)) await_setup();
        if (get_local_id(0) == 0) copy_stages(ARGS, &ring, maps, &acquired, work);
    }
}

#if PACKED
#if STAGES < 3
#error "a warp of prepare_scales could run two phases ahead, which a barrier's parity cannot show"
#endif

// In a round, each lane prepares 8 columns of a group.
#define ROUNDS CEIL_DIV(SCALE_GROUPS * TILE_N, 256)
#define ROUNDS_AT_ONCE (!GATHERS_ROUNDS ? 1 : ROUNDS < 4 ? ROUNDS : 4)
#define round_group(round) ((32 * (round) + lane) / (TILE_N / 8))
#define round_column(round) ((32 * (round) + lane) % (TILE_N / 8) * 8)

// Three warps take turns, so that three stages' loads are in flight.
INLINE void prepare_scales(PARAMS, Ring ring, int turn) {
    const int lane = get_local_id(0) % 32;
    FOR_EACH_WORK(index) {
        const Work work = find_work(ARGS, index, count);
        if (index == get_group_id(0)) await_setup();
        NO_UNROLL for (int step = work.first_step; step < work.end_step; step++, advance(&ring)) {
            turn = turn == 2 ? 0 : turn + 1;
            if (turn) continue;
            local uchar* scales = stage_scales(ring);
            NO_UNROLL for (int first = 0; first < ROUNDS; first += ROUNDS_AT_ONCE) {
                uint16 words[ROUNDS_AT_ONCE];
                UNROLL for (int i = 0; i < ROUNDS_AT_ONCE; i++)
                    words[i] = find_scales(ARGS, work.b, step * TILE_K + round_group(first + i) * GROUP_K,
                                            work.n + round_column(first + i));
                barrier_wait(empty_barrier(ring), ring.phase ^ 1);
                UNROLL for (int i = 0; i < ROUNDS_AT_ONCE; i++)
                    if (round_group(first + i) < SCALE_GROUPS)
                        store_scales(scales, round_group(first + i), round_column(first + i), words[i]);
            }
            sync_warp();
            signal(full_barrier(ring));
        }
    }
}
#endif
