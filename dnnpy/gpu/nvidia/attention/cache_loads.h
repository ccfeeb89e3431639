// Brings TILE_KEYS keys, or their values, to shared memory as rows of HALF. Eight neighbouring
// threads share a row, and take its chunks of 8 columns in turn:
//
//           | 8 | 8 | .. | 8  | 8 | 8 |
//   key 0   | 0 | 1 | .. | 7  | 0 | 1 |        head size 80
//   key 1   | 8 | 9 | .. | 15 | 8 | 9 |        (threads)
//
// With COPIES_ASYNC the cache is aligned HALF, and cp.async moves it. Otherwise it passes through
// registers: FETCH loads it, and DEQUANTIZE converts and stores it an iteration later.

#include "_codegen/include/attention/paging.h"
#include "gpu/nvidia/attention/instructions.h"

// Offsets and pitches count 16-byte chunks. An odd pitch spreads a column over all the banks.
#define key_CHUNKS (HEAD_SIZE / 8)
#define value_CHUNKS (VALUE_SIZE / 8)
#define key_PITCH (key_CHUNKS + 1)
#define value_PITCH (value_CHUNKS + 1)
#define key_START (TILE_ROWS * key_PITCH)  // after the queries
#define value_START (key_START + TILE_KEYS * key_PITCH)
#define SHARED_CHUNKS (value_START + TILE_KEYS * value_PITCH)

#define PASS_KEYS (THREADS / 8)
#define PASSES (TILE_KEYS / PASS_KEYS)
#define own_key(pass) ((pass) * PASS_KEYS + (int)(thread / 8))
#define own_chunk(c) ((c) * 8 + (int)(thread % 8))
#define own_place(t) (t##_START + own_key(0) * t##_PITCH + own_chunk(0))
#define place_step(t, pass, c) ((pass) * PASS_KEYS * t##_PITCH + 8 * (c))

#define FOR_PASSES(pass) UNROLL for (int pass = 0; pass < PASSES; pass++)
#define FOR_OWN_CHUNKS(t, c) \
    UNROLL for (int c = 0; c < CEIL_DIV(t##_CHUNKS, 8); c++) if (c < t##_CHUNKS / 8 || own_chunk(c) < t##_CHUNKS)

// A lone warp has nothing else to do while it waits for the block table, so it reads an iteration
// ahead. Larger work-groups, and those that dequantize, need the registers more.
#if HAS_block_table && THREADS == 32 && COPIES_ASYNC
#define LOOK_AHEAD(first) FOR_PASSES(pass) pages[pass] = page_of(tile, (first) + own_key(pass))
#define own_slot(first, pass) slot_in(pages[pass], tile, (first) + own_key(pass))
#else
#define LOOK_AHEAD(first)
#define own_slot(first, pass) slot_of(ARGS, tile, (first) + own_key(pass))
#endif
#define FIND_SLOTS(first)               \
    const uint thread = fresh_thread(); \
    Slot slots[PASSES];                 \
    FOR_PASSES(pass) slots[pass] = own_slot(first, pass);

#if COPIES_ASYNC
#define COPY(t, first)                                                                   \
    {                                                                                    \
        FIND_SLOTS(first)                                                                \
        const uint to = opaque(shared_address(shared) + 16 * own_place(t));              \
        FOR_PASSES(pass) FOR_OWN_CHUNKS(t, c)                                            \
            copy_async(to + 16 * place_step(t, pass, c),                                 \
                       slot_address(t, tile, slots[pass]) + 8 * own_chunk(0) + 64 * c, 16); \
        commit_copies();                                                                 \
    }
#else
// The code becomes the last byte of 2^23, which is faster than a conversion instruction.
INLINE float4 convert_s8x4(uint word) {
    const uint biased = word ^ 0x80808080u, base = as_uint(0x1p23f);
    return as_float4((uint4)(insert_byte(base, biased, 0), insert_byte(base, biased, 1),
                             insert_byte(base, biased, 2), insert_byte(base, biased, 3))) - (0x1p23f + 128);
}
#if CONVERTS_FP8
#define converts_e4m3(t) (t##_type == TYPE_f8_e4m3)
#else
#define converts_e4m3(t) false
#define convert_e4m3x4(word) ((float4)0)
#endif

#define STAGE_OF(t)                                                                                 \
    typedef struct { t##_words words[PASSES][CEIL_DIV(t##_CHUNKS, 8)]; float scales[PASSES]; } t##_stage; \
    INLINE uint4 t##_pairs(t##_words words, float scale) {                                          \
        const float8 x = scale * (                                                                  \
            t##_type == TYPE_s8 ? (float8)(convert_s8x4(words.x), convert_s8x4(words.y))            \
            : converts_e4m3(t)  ? (float8)(convert_e4m3x4(words.x), convert_e4m3x4(words.y))        \
                                : t##_decode_words(words));                                         \
        return (uint4)(make_pair(x.s0, x.s1), make_pair(x.s2, x.s3), make_pair(x.s4, x.s5), make_pair(x.s6, x.s7)); \
    }
STAGE_OF(key)
STAGE_OF(value)

#define FETCH_ROW(t, stage, pass)                                                               \
    FOR_OWN_CHUNKS(t, c) stage.words[pass][c] = t##_get_words(b, i, 8 * own_chunk(c));          \
    stage.scales[pass] = t##_scales_load(b, i, 0)
#define FETCH(keys, values, first)                                             \
    {                                                                          \
        FIND_SLOTS(first)                                                      \
        FOR_PASSES(pass) {                                                     \
            const idx b = flat_page(tile, slots[pass]), i = slots[pass].index; \
            FETCH_ROW(key, keys, pass);                                        \
            FETCH_ROW(value, values, pass);                                    \
        }                                                                      \
    }
#define DEQUANTIZE(t, stage)              \
    FOR_PASSES(pass) FOR_OWN_CHUNKS(t, c) \
        (shared + own_place(t))[place_step(t, pass, c)] = t##_pairs(stage.words[pass][c], stage.scales[pass])
#endif
