// The matrix built-in and the block read in plain C, as their specifications describe them.
//
// A GPU does not report a load that breaks a rule. Here it prints the rule, and gives all ones,
// which is NaN in f16 and bf16.

#define EMULATION static __attribute__((noinline))
#define round_to_bf16 encode_bf16
#define IS_UNIFORM(x) sub_group_all((x) == sub_group_broadcast(x, 0))

INLINE bool obeys(bool holds, constant char* rule) {
    if (!holds && LANE == 0) printf("dnnpy: undefined on a GPU: %s\n", rule);
    return holds;
}

EMULATION uint block_read_poison(ulong address, int alignment) {
    const bool is_legal = obeys(get_sub_group_size() == LANES, "the sub-group is partial")
                        & obeys(IS_UNIFORM(address), "lanes give a block read different addresses")
                        & obeys(address % alignment == 0, "a block read is misaligned");
    return is_legal ? 0 : ~0u;
}
#define CHECKED(read, bits, pointer, alignment) \
    ((read) | (PASTE(BLOCK_TYPE_, bits))block_read_poison((ulong)(pointer), alignment))

INLINE SUM operand_value(int type, uint bits) {
    return type == TYPE_s8 ? (SUM)(char)bits
         : type == TYPE_u8 ? (SUM)(uchar)bits
         : type == TYPE_f16 ? (SUM)decode_f16(bits) : (SUM)decode_bf16(bits);
}

EMULATION __attribute__((overloadable)) Sums MATRIX_MAD(BY_ROW(A_ARGUMENT) a, B_ARGUMENT b, Sums sums) {
    const int per_lane = FRAGMENT_K / LANES, per_word = 32 / OPERAND_BITS;
#pragma unroll 1
    for (int word = 0; word < 8; word++, b = b.s12345670)
        UNROLLED for (int field = 0; field < per_word; field++) {
            const int k = word * per_word + field;
            const SUM right = operand_value(B_TYPE, (uint)b.s0 >> field * OPERAND_BITS);
            UNROLLED for (int r = 0; r < FRAGMENT_ROWS; r++) {
                const uint held = sub_group_broadcast((uint)AT_ROW(a, r), k / per_lane);
                AT_ROW(sums, r) += operand_value(A_TYPE, held >> field % per_lane * OPERAND_BITS) * right;
            }
        }
    return sums;
}

#if FRAGMENT_ROWS > 1
INLINE __attribute__((overloadable)) SUM MATRIX_MAD(A_ARGUMENT a, B_ARGUMENT b, SUM sum) {
    return MATRIX_MAD((BY_ROW(A_ARGUMENT))a, b, (Sums)sum).s0;
}
#endif
