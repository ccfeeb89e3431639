// Intel's matrix engines. One instruction of a sub-group adds A x B to a fragment of sums:
//
//       A: FRAGMENT_K                   B: LANES           sums: LANES
//      +----+----+-----+               +--+--+---+        +--+--+---+
//      | l0 | l1 | ... |  FRAGMENT_  x |l0|l1|...|   ->   |l0|l1|...|  FRAGMENT_ROWS
//      +----+----+-----+  ROWS         |  |  |   |        +--+--+---+
//                                      +--+--+---+
//
// A row of A is 32 bytes, dealt out over the lanes, with one vector component for each row. Lane l
// holds column l of B, as 8 words with the lowest k in the lowest bits, and column l of the sums.
//
// LANES           8 or 16: the device's least sub-group size
// A_TYPE, B_TYPE  both f16, both bf16, or each s8 or u8
// EMULATED        plain C stands in for the built-ins

#include "gpu/intel/subgroups.h"

#define FRAGMENT_K (256 / OPERAND_BITS)
#define PASTE_(a, b) a##b
#define PASTE(a, b) PASTE_(a, b)

#if FRAGMENT_ROWS == 1
#define ROW_COUNT
#define AT_ROW(vector, r) (vector)
#else
#define ROW_COUNT FRAGMENT_ROWS
#define AT_ROW(vector, r) (vector)[r]
#endif
#define BY_ROW(type) PASTE(type, ROW_COUNT)

// The built-ins take signed vectors for every type but u8.
#if LANES == 8
#define A_BITS 32
#define A_WORD uint
#define A_SIGNED int
#else
#define A_BITS 16
#define A_WORD ushort
#define A_SIGNED short
#endif
#if A_TYPE == TYPE_u8
#define A_ARGUMENT A_WORD
#else
#define A_ARGUMENT A_SIGNED
#endif
#if B_TYPE == TYPE_u8
#define B_ARGUMENT uint8
#else
#define B_ARGUMENT int8
#endif
#if OPERAND_BITS == 8
#define SUM int
#else
#define SUM float
#endif

typedef BY_ROW(A_WORD) FragmentA;
typedef uint8 FragmentB;
typedef BY_ROW(SUM) Sums;

#define LOCAL_READ_(bits, pointer) BLOCK_CALL_##bits(read, 8)((local const BLOCK_TYPE_##bits*)(pointer))
#define read_local_block(bits, pointer) CHECKED(LOCAL_READ_(bits, pointer), bits, pointer, 16)
#define read_block(bits, count, pointer) CHECKED(block_read(bits, count, pointer), bits, pointer, 4)

#if EMULATED
#include "gpu/intel/xmx_emulated.h"
#else
#define CHECKED(read, bits, pointer, alignment) (read)
#define round_to_bf16 intel_convert_bfloat16_as_ushort
#endif

#define multiply(a, b, sums) \
    MATRIX_MAD(PASTE(as_, BY_ROW(A_ARGUMENT))(a), PASTE(as_, B_ARGUMENT)(b), sums)

// Two floats as a word of 16-bit operands, rounded to nearest even.
INLINE uint rounded_pair(float low, float high) {
#if A_TYPE == TYPE_bf16
    return as_uint((ushort2)(round_to_bf16(low), round_to_bf16(high)));
#else
    return as_uint((half2)((half)low, (half)high));
#endif
}

INLINE uint4 rounded_pairs(float8 x) {
    return (uint4)(rounded_pair(x.s0, x.s1), rounded_pair(x.s2, x.s3), rounded_pair(x.s4, x.s5),
                   rounded_pair(x.s6, x.s7));
}
