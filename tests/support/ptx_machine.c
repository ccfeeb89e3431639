// Runs a kernel that ptx_to_c.py has translated: its threads take turns, and stop at each instruction
// that a warp or a work-group does together. Those are written here from the PTX manual.
//
// A copy by cp.async lands only when it is waited for. The copy engine and wgmma finish at once.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "ptx_machine.h"

#define FAIL(...) (fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), has_failed = 1)
static int has_failed;

float from_f16(u64 bits) { union { u16 u; _Float16 f; } x = {bits}; return x.f; }
u64 to_f16(double value) { union { _Float16 f; u16 u; } x = {value}; return x.u; }
float from_bf16(u64 bits) { return as_f32(bits << 16); }
u64 to_bf16(double value) {
    const u32 bits = f32_bits(value);
    return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
}
float from_e5m2(u64 bits) { return from_f16((bits & 255) << 8); }
float from_e4m3(u64 bits) { return (bits & 127) == 127 ? 0.0f / 0 : from_f16((bits & 128) << 8 | (bits & 127) << 7) * 256; }
float as_f32(u64 bits) { union { u32 u; float f; } x = {bits}; return x.f; }
u64 f32_bits(float value) { union { float f; u32 u; } x = {value}; return x.u; }
s64 saturated(double x, double low, double high) { return x != x ? 0 : x < low ? low : x > high ? high : x; }

u64 high_u64(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }
u64 high_s64(s64 a, s64 b) { return (__int128)a * b >> 64; }
int count_ones(u64 x) { return __builtin_popcountll(x); }
int bit_length(u64 x) { return x ? 64 - __builtin_clzll(x) : 0; }

u64 lop3(u32 a, u32 b, u32 c, int table) {
    u32 out = 0;
    for (int i = 0; i < 8; i++) if (table >> i & 1) out |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
    return out;
}

u64 prmt(u32 a, u32 b, u32 selectors) {
    u32 out = 0;
    for (int i = 0; i < 4; i++, selectors >>= 4) {
        const u8 byte = ((u64)b << 32 | a) >> (selectors & 7) * 8;
        out |= (u32)(selectors & 8 ? byte >> 7 ? 255 : 0 : byte) << 8 * i;
    }
    return out;
}

u8* shared_at(Thread* t, u32 address, int size) {
    if (address % size == 0 && address + size <= t->group->shared_bytes) return t->group->shared + address;
    FAIL("%d bytes at shared address %u, of %d", size, address, t->group->shared_bytes);
    return t->group->shared;
}

u8* global_at(Thread* t, u64 address, int size) {
    if (t && t->is_early) FAIL("global memory is touched before the wait for the last kernel");
    static u8 nowhere[16];
    if (address % size) FAIL("%d bytes at the misaligned address %llx", size, address);
    return address % size ? nowhere : (u8*)address;
}

void copy_async(Thread* t, u32 to, u64 from, int size) {
    Copy* copy = t->copies + t->started++ % MOST_COPIES;
    *copy = (Copy){to, t->commits};
    if (size) memcpy(copy->bytes, global_at(t, from, 16), size);
}

void land_copies(Thread* t, int before) {
    for (Copy* c; t->landed < t->started && (c = t->copies + t->landed % MOST_COPIES)->commit < before; t->landed++)
        memcpy(shared_at(t, c->to, 16), c->bytes, 16);
}

void arrive(Thread* t, u32 address, int arrivals, int bytes) {
    Barrier* barrier = (Barrier*)shared_at(t, address, 8);
    barrier->pending -= arrivals, barrier->bytes += bytes;
    if (barrier->pending < 0) FAIL("too many arrivals at the barrier at %u", address);
    if (!barrier->pending && !barrier->bytes) barrier->pending = barrier->count, barrier->phase ^= 1;
}

static u32 swizzled(u32 address) { return address ^ (address >> 3 & 0x70); }

void copy_box(Thread* t, u32 to, const Map* map, int x, int y, int z, int w, u32 barrier) {
    const int unit = map->elemtype ? 4 : 1, width = map->box_dim[0] * unit;
    u32 place = to;
    for (u32 k = z; k < z + map->box_dim[2]; k++)
        for (u32 j = y; j < y + map->box_dim[1]; j++)
            for (u32 i = x * unit; i < x * unit + width; i += unit) {
                const u64* strides = map->global_stride;
                u32 word = 0;
                if (i < map->global_dim[0] * unit && j < map->global_dim[1] && k < map->global_dim[2])
                    memcpy(&word, (u8*)map->global_address + i + (j * strides[0] + k * strides[1] + w * strides[2]) * t->stride_unit, unit);
                if (unit == 4) word = word + 0x1000 & ~0x1fff;
                memcpy(shared_at(t, swizzled(place), unit), &word, unit);
                place += unit;
            }
    arrive(t, barrier, 0, to - place);
}

static const int SIZES[] = {[F16] = 2, [BF16] = 2, [TF32] = 4, [S8] = 1, [U8] = 1, [E4M3] = 1, [E5M2] = 1};

static float decoded(int type, const void* from) {
    switch (type) {
    case F16: return from_f16(*(u16*)from);
    case BF16: return from_bf16(*(u16*)from);
    case TF32: return as_f32(*(u32*)from & ~0x1fff);
    case S8: return *(s8*)from;
    case U8: return *(u8*)from;
    case E4M3: return from_e4m3(*(u8*)from);
    default: return from_e5m2(*(u8*)from);
    }
}

// Element k of a row of A, or a column of B, from registers `first`, `first + step` of four lanes.
static float fragment(Thread* warp, int line, int k, int type, int first, int step) {
    const int byte = k * SIZES[type];
    return decoded(type, (u8*)(warp[line % 8 * 4 + byte % 16 / 4].in + first + line / 8 + byte / 16 * step) + byte % 4);
}

static float in_shared(Thread* t, u64 descriptor, int line, int k, int type, int is_transposed) {
    const u32 start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
    const u32 offset = is_transposed ? line / 64 * leading + k / 8 * stride + k % 8 * 128 + line % 64 * 2
                                     : line / 8 * stride + line % 8 * 128 + k * SIZES[type];
    return decoded(type, shared_at(t, swizzled(start + offset), 1));
}

// `in` holds A from word 0 and B from word 4, as registers or as descriptors. `out` holds the sums.
static void multiply(Thread* warp, const Product* p) {
    static float a[16][32], b[256][32];
    for (int k = 0; k < p->k; k++) {
        for (int m = 0; m < p->m; m++)
            a[m][k] = p->a_in_shared ? in_shared(warp, warp->in[0], warp->id % 128 / 2 + m, k, p->a, p->transposes & 1)
                                     : fragment(warp, m, k, p->a, 0, 2);
        for (int n = 0; n < p->n; n++)
            b[n][k] = p->b_in_shared ? in_shared(warp, warp->in[4], n, k, p->b, p->transposes >> 1) : fragment(warp, n, k, p->b, 4, 1);
    }
    for (int m = 0; m < p->m; m++)
        for (int n = 0; n < p->n; n++) {
            double sum = 0;
            for (int k = 0; k < p->k; k++) sum += (double)a[m][k] * b[n][k];
            u64* out = warp[m % 8 * 4 + n % 8 / 2].out + n / 8 * 4 + m / 8 * 2 + n % 2;
            *out = p->a == S8 || p->a == U8 ? (u32)(*out + (s64)sum) : f32_bits(as_f32(*out) + sum);
        }
}

static void run_together(Thread* warp, int operation) {
    u32 votes = 0;
    for (int lane = 0; lane < 32; lane++) votes |= (u32)(warp[lane].in[0] != 0) << lane;
    if (operation == MULTIPLY) return multiply(warp, &warp->product);
    for (int lane = 0; lane < 32; lane++) {
        Thread* t = warp + lane;
        if (operation == SHUFFLE) t->out[0] = warp[t->in[1] % 32].in[0];
        if (operation == VOTE) t->out[0] = votes;
        for (int i = 0; operation == LOAD_MATRICES && i < 8; i++) {
            const int along = lane % 4 * 2 + i % 2, across = lane / 4, is_transposed = t->in[1];
            const u16* row = (u16*)shared_at(t, warp[i / 2 * 8 + (is_transposed ? along : across)].in[0], 16);
            t->out[i / 2] = (i % 2 ? t->out[i / 2] : 0) | (u32)row[is_transposed ? across : along] << i % 2 * 16;
        }
    }
}

// Gives each thread a turn. Returns how many have not ended; `progress` counts those that got on.
static int take_turns(Kernel kernel, Thread* threads, int count, long* progress) {
    int alive = 0, arrived[16] = {0};
    for (Thread* warp = threads; warp < threads + count; warp += 32) {
        int waiting, present;
        do {
            Thread* first = NULL;
            waiting = present = 0;
            for (Thread* t = warp; t < warp + 32; t++) {
                const int before = t->resume;
                if (t->state <= POLLING) t->state = kernel(t), *progress += t->state != POLLING || t->resume != before;
                present += t->state != ENDED;
                if (t->state > BARRIER && (first = first ? first : t)->resume == t->resume) waiting++;
            }
            if (!waiting || waiting < present) break;
            run_together(warp, first->state);
            for (Thread* t = warp; t < warp + 32; t++) if (t->state != ENDED) t->state = READY;
        } while (!has_failed);
        alive += present;
    }
    for (Thread* t = threads; t < threads + count; t++) if (t->state == BARRIER) arrived[t->in[0]]++;
    for (Thread* t = threads; t < threads + count; t++)
        if (t->state == BARRIER && arrived[t->in[0]] == (t->in[1] ? t->in[1] : alive)) t->state = READY, ++*progress;
    return alive;
}

// At most `resident` work-groups run at once, in the order of their numbers. Returns 0 if all went well.
int launch(Kernel kernel, u8** parameters, const int sizes[6], int words, int shared_bytes, int resident, int stride_unit) {
    const int size = sizes[0] * sizes[1] * sizes[2], count = (size + 31) / 32 * 32, groups = sizes[3] * sizes[4] * sizes[5];
    if (resident > groups) resident = groups;
    Thread* threads = malloc(sizeof(Thread) * count * resident);
    u64* registers = malloc(8L * words * count * resident);
    Group* slots = calloc(resident, sizeof(Group));
    int started = 0, running = 0, idle_rounds = 0;
    for (has_failed = 0; !has_failed && (running || started < groups);) {
        long progress = 0;
        for (int slot = 0; slot < resident; slot++) {
            Group* group = slots + slot;
            if (!group->is_running && started < groups) {
                group->is_running = 1, group->id = started++, group->shared_bytes = shared_bytes, running++;
                memset(group->shared, 0xff, shared_bytes);
                for (int i = 0; i < count; i++) {
                    Thread* t = threads + slot * count + i;
                    memset(t, 0, (u8*)t->out - (u8*)t);
                    t->group = group, t->id = i, t->state = i < size ? READY : ENDED, t->stride_unit = stride_unit;
                    t->r = registers + (long)words * (t - threads), t->parameters = parameters, t->sizes = sizes;
                }
            }
            if (group->is_running && !take_turns(kernel, threads + slot * count, count, &progress)) group->is_running = 0, running--;
        }
        idle_rounds = progress ? 0 : idle_rounds + 1;
        if (idle_rounds > 2000) FAIL("the kernel hangs");
    }
    free(threads), free(registers), free(slots);
    return has_failed;
}
