// Intel's sub-groups: LANES work-items that run in lockstep.
//
// A block read of `count` elements a lane gives lane l the elements l, l + LANES, ... from one
// address, which all lanes must share. Reads need it 4-byte aligned, and writes 16-byte aligned.
// `bits` is 8, 16 or 32 and `count` is 2, 4, 8 or empty; values are unsigned integers.

#ifndef LANES
#define LANES 16
#endif
#define LANE ((int)get_sub_group_local_id())
// The broadcast tells the compiler that all lanes agree, so addresses take scalar registers.
#define SUBGROUP_ID ((int)sub_group_broadcast(get_sub_group_id(), 0))
#define UNROLLED _Pragma("unroll")
#define SUBGROUP_KERNEL kernel __attribute__((intel_reqd_sub_group_size(LANES)))

// Every device with these sub-groups has half, and builds it five times as fast as vload_half.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define decode_f16(bits) ((float)as_half((ushort)(bits)))

#define BLOCK_TYPE_8 uchar
#define BLOCK_TYPE_16 ushort
#define BLOCK_TYPE_32 uint
#define BLOCK_CALL_8(verb, count) intel_sub_group_block_##verb##_uc##count
#define BLOCK_CALL_16(verb, count) intel_sub_group_block_##verb##_us##count
#define BLOCK_CALL_32(verb, count) intel_sub_group_block_##verb##count

#define BLOCK_READ_(bits, count, pointer) \
    BLOCK_CALL_##bits(read, count)((global const BLOCK_TYPE_##bits*)(pointer))
#define BLOCK_WRITE_(bits, count, pointer, value) \
    BLOCK_CALL_##bits(write, count)((global BLOCK_TYPE_##bits*)(pointer), value)
#define block_read(bits, count, pointer) BLOCK_READ_(bits, count, pointer)
#define block_write(bits, count, pointer, value) BLOCK_WRITE_(bits, count, pointer, value)
