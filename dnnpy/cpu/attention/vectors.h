// What the CPU attention kernels share: heads as whole vectors, and a vector exp.

#include "cpu/gemm/lanes.h"
#include "_codegen/include/attention/combine.h"
#include "_codegen/include/attention/paging.h"

#define KEY_VECTORS CEIL_DIV(HEAD_SIZE, LANES)
#define VALUE_VECTORS CEIL_DIV(VALUE_SIZE, LANES)

typedef union { floats all; float lanes[LANES]; } Vector;

// Declares a function that dequantizes LANES columns from j on, with zeros for those from `size` on.
#define VECTOR_READER(name, t, size)                                                              \
    INLINE floats name(PARAMS, idx b, idx i, idx j) {                                             \
        if (t##_has_runs && j + LANES <= size)                                                    \
            return adjacent_floats(t##_type, address_of(t, t##_offset(b, i, j))) * t##_scales_load(b, i, j); \
        return BY_EIGHTS(float, read_##t(ARGS, b, i, j), read_##t(ARGS, b, i, j + 8));            \
    }
VECTOR_READER(query_vector, query, HEAD_SIZE)
VECTOR_READER(key_vector, key, HEAD_SIZE)
VECTOR_READER(value_vector, value, VALUE_SIZE)

#define PREFETCH_HEAD(t, size, slot)                                                     \
    if (t##_has_runs) UNROLLED for (int line = 0; line < size * t##_bits / 8; line += 64) \
        prefetch_to_level(address_of(t, t##_at((slot).page, tile.kv_head, (slot).index, 0)) + line, 2)

// A key's slot. It also requests the key and the value that are so many further on.
INLINE Slot slot_with_prefetch(PARAMS, Tile tile, idx key, int distance) {
    const Slot ahead = slot_of(ARGS, tile, key + distance);
    PREFETCH_HEAD(key, HEAD_SIZE, ahead);
    PREFETCH_HEAD(value, VALUE_SIZE, ahead);
    return slot_of(ARGS, tile, key);
}

// For x <= 0, as 2^n exp(r) with |r| <= ln(2) / 2. Results near the subnormals become 0.
INLINE floats vector_exp(floats x) {
    const floats biased = x * M_LOG2E_F + (0x1.8p23f + 127), n = biased - (0x1.8p23f + 127);
    const floats r = x - n * 0x1.63p-1f + n * 2.12194440e-4f;
    const floats series = 1 + r * (1 + r * (0.5f + r * (1 / 6.0f + r * (1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f))))));
    return x < -80 ? 0 : series * bits_as(floats, bits_as(uints, biased) << 23);
}
