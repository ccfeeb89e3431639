// What ptx_machine.c shares with the kernels that it runs.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;

enum { READY, POLLING, ENDED, BARRIER, SYNC_WARP, SHUFFLE, VOTE, LOAD_MATRICES, MULTIPLY };
enum { F16, BF16, TF32, S8, U8, E4M3, E5M2 };

#define MOST_COPIES 128
typedef struct { u32 to; int commit; u8 bytes[16]; } Copy;
typedef struct { int bytes; s16 pending; u8 count, phase; } Barrier;
typedef struct { int m, n, k, a, b, a_in_shared, b_in_shared, transposes; } Product;
typedef struct {
    u64 global_address, global_stride[3];
    u32 global_dim[4], box_dim[4], element_stride[4], rank, elemtype, interleave_layout, swizzle_mode, fill_mode;
} Map;

typedef struct {
    u8 shared[228 * 1024];
    int id, is_running, shared_bytes, padding;
} Group;

typedef struct {
    Group* group;
    u64* r;
    u8** parameters;
    const int* sizes;  // Of a work-group, and then of the grid.
    int id, state, resume, stride_unit, started, landed, commits, is_early;
    Product product;
    u64 in[6], out[128];
    Copy copies[MOST_COPIES];
} Thread;

typedef int (*Kernel)(Thread*);

float from_f16(u64), from_bf16(u64), from_e4m3(u64), as_f32(u64);
u64 to_f16(double), to_bf16(double), f32_bits(float), lop3(u32, u32, u32, int), prmt(u32, u32, u32);
u64 high_u64(u64, u64), high_s64(s64, s64);
s64 saturated(double, double, double);
int count_ones(u64), bit_length(u64);
double fma(double, double, double), fmin(double, double), fmax(double, double), fabs(double), sqrt(double);
double exp2(double), log2(double), tanh(double), rint(double), trunc(double), floor(double), ceil(double);
u8 *shared_at(Thread*, u32, int), *global_at(Thread*, u64, int);
void copy_async(Thread*, u32, u64, int), land_copies(Thread*, int), arrive(Thread*, u32, int, int);
void copy_box(Thread*, u32, const Map*, int, int, int, int, u32);
