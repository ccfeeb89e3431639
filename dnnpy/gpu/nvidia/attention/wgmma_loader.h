// The loader of wgmma.cl. It copies row by row, so a tile may span pages of any size, and keys past
// the last repeat it (paging.h) where the copy engine would bring in unused slots.
//
// A tile is cut into atoms of 64 columns, each with the 128-byte swizzle. Eight neighbouring threads
// share a row of an atom, and a warpgroup moves 16 rows in a pass. An atom of queries or values has
// 64 rows, and one of keys has them all.

#include "_codegen/include/attention/paging.h"

#define key_CHUNKS (HEAD_SIZE / 8)
#define value_CHUNKS (VALUE_SIZE / 8)
#define key_ATOMS CEIL_DIV(HEAD_SIZE, 64)
#define value_ATOMS CEIL_DIV(VALUE_SIZE, 64)
#define key_ATOM_ROWS TILE_KEYS
#define value_ATOM_ROWS 64

#define QUERY_BYTES (64 * key_ATOMS * 128)  // for each warpgroup
#define key_BYTES (TILE_KEYS * key_ATOMS * 128)
#define value_BYTES (TILE_KEYS * value_ATOMS * 128)
#define key_START (2 * QUERY_BYTES)
#define value_START (key_START + STAGES * key_BYTES)
#define key_BARRIERS (value_START + STAGES * value_BYTES)
#define value_BARRIERS (key_BARRIERS + STAGES * 16)
#define SHARED_BYTES (value_BARRIERS + STAGES * 16)

#define tile_address(t, ring) ((ring).start + t##_START + (ring).stage * t##_BYTES)
#define full_barrier(t, ring) ((ring).start + t##_BARRIERS + (ring).stage * 16)
#define empty_barrier(t, ring) (full_barrier(t, ring) + 8)

#define pass_offset(atoms, atom_rows, pass, atom) \
    ((16 * (pass) / (atom_rows) * (atoms) + (atom)) * (atom_rows) * 128 + 16 * (pass) % (atom_rows) * 128)
#define FOR_OWN_CHUNKS(t, atom) \
    UNROLL for (int atom = 0; atom < t##_ATOMS; atom++) if (atom < t##_CHUNKS / 8 || 8 * atom + thread % 8 < t##_CHUNKS)

INLINE void make_barriers(uint start) {
    if (get_local_id(0) % 32 < 2 * STAGES) {
        const uint full = start + key_BARRIERS + get_local_id(0) % 32 * 16;
        barrier_init(full, 128);
        barrier_init(full + 8, 8);
    }
}

INLINE void await_tile(uint full, uint phase) {
    barrier_wait(full, phase);
    fence_for_wgmma();
}

// Each warpgroup loads its own, and meets at named barrier 1 or 2.
INLINE void load_queries(PARAMS, Tile tile, local uchar* shared, uint group) {
    const uint thread = get_local_id(0) % 128;
    uint4 words[4][key_ATOMS];
    UNROLL for (int pass = 0; pass < 4; pass++) {
        const Row row = row_of(tile, 64 * group + 16 * pass + thread / 8);
        FOR_OWN_CHUNKS(key, atom)
            words[pass][atom] = query_get_words(flat_head(row), row.token, 64 * atom + thread % 8 * 8);
    }
    local uchar* to = shared + group * QUERY_BYTES + swizzled(16 * thread);
    UNROLL for (int pass = 0; pass < 4; pass++)
        FOR_OWN_CHUNKS(key, atom) *(local uint4*)(to + pass_offset(key_ATOMS, 64, pass, atom)) = words[pass][atom];
    fence_for_wgmma();
    __asm__ volatile("bar.sync %0, 128;" :: "r"(1 + group) : "memory");
}

#define COPY_TILE(t)                                                                                  \
    barrier_wait(empty_barrier(t, ring), ring.phase ^ 1);                                             \
    UNROLL for (int pass = 0; pass < TILE_KEYS / 16; pass++) {                                        \
        global const t##_t* row = slot_address(t, tile, slots[pass]) + thread % 8 * 8;                \
        FOR_OWN_CHUNKS(t, atom)                                                                       \
            copy_async(tile_address(t, ring) + own_cell + pass_offset(t##_ATOMS, t##_ATOM_ROWS, pass, atom), \
                       row + 64 * atom, 16);                                                          \
    }                                                                                                 \
    arrive_after_copies(full_barrier(t, ring));

INLINE void load_cache(PARAMS, Tile tile, uint start) {
    const uint thread = get_local_id(0), own_cell = swizzled(16 * thread);
    Ring ring = {start, 0, 0};
    NO_UNROLL for (idx first = tile.keys.first; first < tile.keys.end; first += TILE_KEYS, advance(&ring)) {
        Slot slots[TILE_KEYS / 16];
        UNROLL for (int pass = 0; pass < TILE_KEYS / 16; pass++)
            slots[pass] = slot_of(ARGS, tile, first + 16 * pass + thread / 8);
        COPY_TILE(key)
        COPY_TILE(value)
    }
    wait_all_copies();
}
