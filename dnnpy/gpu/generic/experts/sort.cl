// A stable counting sort of slots by their expert. Slot s is choice s % CHOICES of token s / CHOICES.
//
// A work-group places SHARE slots, and copies their tokens' rows. It first counts all the slots for
// itself, which saves a launch. An index that names no expert gets no row.

#define expert_of(slot) indices_load_int(0, (slot) / CHOICES, (slot) % CHOICES)
#define is_expert(index) ((uint)(index) < EXPERTS)

INLINE void copy_chunk(PARAMS, idx token, idx row, idx n) {
    if (n + 8 <= N) dst_put8(0, row, n, src_get8(0, token, n));
    else for (; n < N; n++) dst_put(dst_offset(0, row, n), src_get(src_offset(0, token, n)));
}

kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void sort_by_expert(PARAMS) {
    local int totals[EXPERTS], next_row[EXPERTS], experts[THREADS], rows[THREADS];
    const int id = get_local_id(0);
    const idx first = get_group_id(0) * SHARE, end = first + min(SHARE, M - first);

    for (int e = id; e < EXPERTS; e += THREADS) totals[e] = next_row[e] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (idx slot = id; slot < M; slot += THREADS) {
        const int expert = expert_of(slot);
        if (is_expert(expert)) atomic_inc(totals + expert);
        if (is_expert(expert) && slot < first) atomic_inc(next_row + expert);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int e = id, counted = 0, start = 0; e < EXPERTS; e += THREADS) {
        for (; counted < e; counted++) start += totals[counted];
        next_row[e] += start;
        if (first == 0) offsets_put(offsets_offset(0, 0, e), start + totals[e]);
    }

    for (idx base = first; base < end; base += THREADS) {
        const idx slot = base + id;
        const int expert = experts[id] = slot < end ? expert_of(slot) : -1;
        barrier(CLK_LOCAL_MEM_FENCE);
        int row = -1;
        if (is_expert(expert)) {
            row = next_row[expert];
            for (int earlier = 0; earlier < id; earlier++) row += experts[earlier] == expert;
        }
        rows[id] = row;
        if (slot < end) positions_put(positions_offset(0, slot / CHOICES, slot % CHOICES), row);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (is_expert(expert)) atomic_inc(next_row + expert);
        for (int i = 0; i < min((idx)THREADS, end - base); i++)
            for (idx n = 8 * id; n < N && rows[i] >= 0; n += 8 * THREADS)
                copy_chunk(ARGS, (base + i) / CHOICES, rows[i], n);
    }
}
