// Where a key and its value lie. A cache without a block table has one page for each sequence.

#include "_codegen/include/dequantize.h"
#include "_codegen/include/attention/tiles.h"

typedef struct { idx page, index; } Slot;

// Keys past the tile's last repeat it, so no unused slot is read: 0 times its NaN would be NaN.
#define used_key(tile, key) (uidx)SMALLER_INDEX(key, (tile).keys.end - 1)

// In two steps, for a kernel that has other work while the table's entry loads.
#if HAS_block_table
#define page_of(tile, key) block_table_load_int(0, (tile).sequence.index, used_key(tile, key) / PAGE_SIZE)
#define slot_in(page, tile, key) ((Slot){CLAMPED_INDEX(page, 0, PAGES - 1), used_key(tile, key) % PAGE_SIZE})
#else
#define page_of(tile, key) (tile).sequence.index
#define slot_in(page, tile, key) ((Slot){page, used_key(tile, key)})
#endif

INLINE Slot slot_of(PARAMS, Tile tile, idx key) { return slot_in(page_of(tile, key), tile, key); }

// The flat batch index that the accessors of key, value and their scales take.
#define flat_page(tile, slot) ((slot).page * KV_HEADS + (tile).kv_head)
#define slot_address(t, tile, slot) (t##_ptr + t##_at((slot).page, (tile).kv_head, (slot).index, 0))

// Declares a function that dequantizes 8 columns from j on, with zeros for those from `size` on.
#define HEAD_READER(name, t, size)                                    \
    INLINE real8 name(PARAMS, idx b, idx i, idx j) {                  \
        if (j + 8 <= size) return DEQUANTIZED(t, 8, b, i, j);         \
        real8 x = 0;                                                  \
        if (size % 8)                                                 \
            _Pragma("unroll 1") for (idx d = j; d < j + 8; d++) {     \
                x.s0 = d < size ? DEQUANTIZED(t, , b, i, d) : 0;      \
                x = x.s12345670;                                      \
            }                                                         \
        return x;                                                     \
    }
HEAD_READER(read_query, query, HEAD_SIZE)
HEAD_READER(read_key, key, HEAD_SIZE)
HEAD_READER(read_value, value, VALUE_SIZE)
