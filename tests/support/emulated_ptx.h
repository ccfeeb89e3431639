// The PTX of the attention kernel, as the manual defines it, on an Intel sub-group of 32.
// It stands for gpu/nvidia/attention/instructions.h.

#define NO_UNROLL
#define LANE get_sub_group_local_id()
#define fresh_thread() get_local_id(0)
#define uniform(x) (x)
#define opaque(x) (x)
#define shuffle_xor(x, distance) intel_sub_group_shuffle(x, LANE ^ (distance))
#define insert_byte(high, word, index) (((high) & ~255u) | ((word) >> 8 * (index) & 255))

#if IS_BF16
#define make_pair(low, high) (encode_bf16(low) | (uint)encode_bf16(high) << 16)
#define split_pair(pair) (float2)(decode_bf16((pair) & 0xffff), decode_bf16((pair) >> 16))
#else
#define make_pair(low, high) (encode_f16(low) | (uint)encode_f16(high) << 16)
#define split_pair(pair) (float2)(decode_f16((pair) & 0xffff), decode_f16((pair) >> 16))
#endif

// Addresses count from the kernel's array `shared`. A copy lands at once.
#define shared_address(pointer) 0
#define copy_async(to, from, size) (shared[(to) / 16] = *(global const uint4*)(from))
#define commit_copies()
#define wait_copies(pending)

INLINE uint matrix_pair(local uint4* shared, uint address, int matrix, bool transposes) {
    ushort elements[2];
    for (int e = 0; e < 2; e++) {
        const int along = LANE % 4 * 2 + e, across = LANE / 4;
        const uint row = intel_sub_group_shuffle(address, 8 * matrix + (transposes ? along : across));
        elements[e] = ((local ushort*)shared)[row / 2 + (transposes ? across : along)];
    }
    return elements[0] | (uint)elements[1] << 16;
}
#define MATRICES(address, t) (uint4)(matrix_pair(shared, address, 0, t), matrix_pair(shared, address, 1, t), \
                                     matrix_pair(shared, address, 2, t), matrix_pair(shared, address, 3, t))
#define load_matrices(address) MATRICES(address, false)
#define load_matrices_transposed(address) MATRICES(address, true)

// m16n8k16. a0 to a3 are rows 0-7 and 8-15 of k 0-7, and then of k 8-15.
INLINE void mma(float c[4], uint4 a, uint b0, uint b1) {
    for (int step = 0; step < 32; step++) {
        const int i = step / 8, k = step % 8 * 2;
        const uint own_a = k < 8 ? (i < 2 ? a.x : a.y) : (i < 2 ? a.z : a.w);
        const uint x = intel_sub_group_shuffle(own_a, LANE / 4 * 4 + k % 8 / 2);
        const uint y = intel_sub_group_shuffle(k < 8 ? b0 : b1, (LANE % 4 * 2 + i % 2) * 4 + k % 8 / 2);
        const float2 products = split_pair(x) * split_pair(y);
        c[i] += products.x + products.y;
    }
}
