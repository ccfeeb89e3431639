// The loads of cl_intel_subgroup_2d_block_io, for an ocloc that is older than that extension. Its
// compiler has the instruction in fewer shapes: a tall block takes several, and it cannot prefetch.

#define OLD_PARAMETERS long, int, int, int, int2
ushort16 __builtin_IB_subgroup_block_read_flat_u16_m8k16v2(OLD_PARAMETERS);
ushort16 __builtin_IB_subgroup_block_read_flat_u8_m8k32v2(OLD_PARAMETERS);
uint8 __builtin_IB_subgroup_block_read_flat_transpose_u32_k8(OLD_PARAMETERS);
uint8 __builtin_IB_subgroup_block_read_flat_transform_u16_k16(OLD_PARAMETERS);
uint8 __builtin_IB_subgroup_block_read_flat_transform_u8_k32(OLD_PARAMETERS);

#define NEW_CALL(name, ...)                                                       \
    static inline __attribute__((always_inline)) void intel_sub_group_2d_block_##name( \
        global void* base, int width, int height, int pitch, int2 at, ##__VA_ARGS__)
#define OLD_CALL(name, at) \
    __builtin_IB_subgroup_block_read_flat_##name((long)base, width - 1, height - 1, pitch - 1, at)

#define OLD_ROWS(bits, rows, columns, blocks)                                                 \
    NEW_CALL(read_##bits##b_##rows##r##columns##x##blocks##c, ushort* to) {                   \
        _Pragma("unroll") for (int i = 0; i < rows / 8; i++) {                                \
            const ushort16 both = OLD_CALL(u##bits##_m8k##columns##v2, at + (int2)(0, 8 * i)); \
            ((ushort8*)to)[i] = both.lo;                                                      \
            if (blocks == 2) ((ushort8*)to)[rows / 8 + i] = both.hi;                          \
        }                                                                                     \
    }
#define OLD_HEIGHTS(bits, columns, blocks) \
    OLD_ROWS(bits, 8, columns, blocks) OLD_ROWS(bits, 16, columns, blocks) OLD_ROWS(bits, 32, columns, blocks)
OLD_HEIGHTS(16, 16, 1) OLD_HEIGHTS(16, 16, 2) OLD_HEIGHTS(8, 32, 1) OLD_HEIGHTS(8, 32, 2)

NEW_CALL(read_transpose_32b_16r8x1c, uint* to) { *(uint8*)to = OLD_CALL(transpose_u32_k8, at); }
NEW_CALL(read_transform_16b_16r16x1c, uint* to) { *(uint8*)to = OLD_CALL(transform_u16_k16, at); }
NEW_CALL(read_transform_8b_32r16x1c, uint* to) { *(uint8*)to = OLD_CALL(transform_u8_k32, at); }
NEW_CALL(prefetch_32b_8r16x1c) {}
NEW_CALL(prefetch_32b_16r16x1c) {}
