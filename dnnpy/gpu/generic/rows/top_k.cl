// The K largest elements of each row, in order. dst takes their columns.
//
// An element's rank is one word, its value above its column, so no two are equal and the greatest wins.
// LANES work-items take the chunks of a row in turn, and a long row is split over SPLITS work-groups:
//
//   | 8 | 8 | 8 | 8 | 8 | 8 | 8 | 8 | 8 |3|      LANES = 2, SPLITS = 2
//   | 0 | 1 | 0 | 1 | 0 | 1 | 0 | 1 | 0 |1|      lane
//   |   0   |   1   |   0   |   1   |  0  |      split
//
// In each of K rounds every lane offers its best, and only the winner looks for its next. `join_splits`
// does the same with the splits' winners. Without LANES this is the reference: a work-item for each row.

#define NO_RANK 0UL

// NaN is the greatest, and -0 equals 0.
INLINE ulong rank_of(src_t raw, idx n) {
#if src_type == TYPE_s32
    const uint order = (uint)raw ^ 0x80000000u;
#else
    const float x = src_decode(raw);
    const uint order = x != x ? ~0u : x < 0 ? ~as_uint(x) : as_uint(x) | 0x80000000u;
#endif
    return (ulong)order << 32 | (0x80000000u - (uint)n);
}
#define column_of(rank) ((idx)(0x80000000u - (uint)(rank)))
#define rank_at(b, m, n) rank_of(src_get(src_offset(b, m, n)), n)

INLINE void store_place(PARAMS, idx b, idx m, idx place, idx n) {
    dst_put(dst_offset(b, m, place), n);
#ifdef HAS_values
    values_put(values_offset(b, m, place), src_get(src_offset(b, m, n)));
#endif
}

#ifdef LANES
#define GROUP 256
#define FAN (LANES < 16 ? LANES : 16)
#define candidates_of(row) ((global ulong*)candidates_ptr + (row) * SPLITS * K)

INLINE ulong better(ulong best, ulong rank, ulong bound) { return rank < bound ? max(best, rank) : best; }

INLINE ulong best_element(PARAMS, idx b, idx m, idx first_chunk, ulong bound) {
    ulong best = NO_RANK;
    for (uidx n = first_chunk * 8; n < N; n += SPLITS * LANES * 8) {
        if (N % 8 == 0 || n + 8 <= N) {
            const src_t8 x = src_get8(b, m, n);
#define OFFER(i) best = better(best, rank_of(x.s##i, n + i), bound)
            OFFER(0), OFFER(1), OFFER(2), OFFER(3), OFFER(4), OFFER(5), OFFER(6), OFFER(7);
        } else {
            for (idx i = n; i < N; i++) best = better(best, rank_at(b, m, i), bound);
        }
    }
    return best;
}

INLINE ulong best_candidate(PARAMS, ulong row, idx lane, ulong bound) {
    ulong best = NO_RANK;
    for (long i = lane; i < (long)SPLITS * K; i += LANES) best = better(best, candidates_of(row)[i], bound);
    return best;
}

INLINE ulong winner_of(ulong best, idx lane, local ulong* offers) {
    offers[lane] = best;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (lane < FAN) {
        for (int i = FAN; i < LANES; i += FAN) best = max(best, offers[lane + i]);
        offers[LANES + lane] = best;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = 0; i < FAN; i++) best = max(best, offers[LANES + i]);
    return best;
}

INLINE void run_rounds(PARAMS, bool joins, local ulong* shared) {
    const uint splits = joins ? 1 : SPLITS, split = get_group_id(0) % splits;
    const uint own = get_local_id(0) / LANES, lane = get_local_id(0) % LANES;
    // A group's spare rows repeat the last one, to reach every barrier.
    const ulong index = get_group_id(0) / splits * (GROUP / LANES) + own, row = min(index, (ulong)BATCH * M - 1);
    const idx b = BATCH == 1 ? 0 : row / (uidx)M, m = row - (ulong)b * M;
    ulong best = ULONG_MAX, winner = ULONG_MAX;
    for (idx place = 0; place < K; place++) {
        if (best == winner)
            best = joins ? best_candidate(ARGS, row, lane, winner) : best_element(ARGS, b, m, split * LANES + lane, winner);
        winner = winner_of(best, lane, shared + own * (LANES + FAN));
        if (lane == 0 && index == row) {
            if (splits == 1) store_place(ARGS, b, m, place, column_of(winner));
            else candidates_of(row)[(long)split * K + place] = winner;
        }
    }
}

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void top_k(PARAMS) {
    local ulong shared[2 * GROUP];
    run_rounds(ARGS, false, shared);
}

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void join_splits(PARAMS) {
    local ulong shared[2 * GROUP];
    run_rounds(ARGS, true, shared);
}
#else
#define kept_at(place) dst_get(dst_offset(b, m, place))

// An insertion sort in dst, which most elements never enter.
kernel void top_k_ref(PARAMS) {
    const long row = get_global_id(0);
    if (row >= (long)BATCH * M) return;
    const idx b = row / M, m = row % M;
    ulong least = NO_RANK;
    for (idx n = 0; n < N; n++) {
        const ulong rank = rank_at(b, m, n);
        if (rank < least) continue;
        idx place = min(n, (idx)K - 1);
        for (; place > 0 && rank_at(b, m, kept_at(place - 1)) < rank; place--)
            store_place(ARGS, b, m, place, kept_at(place - 1));
        store_place(ARGS, b, m, place, n);
        if (n >= K - 1) least = rank_at(b, m, kept_at(K - 1));
    }
}
#endif
