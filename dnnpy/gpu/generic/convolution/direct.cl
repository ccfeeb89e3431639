// Convolution by loops over the window. dst's (b, m, n) are (image, depth and height), the width
// and the channel. A tap outside src adds nothing, whatever src's zero point is.
//
//   STRIP     depthwise: a work-item computes so many outputs along W, for 8 channels
//   BY_ROWS   or else, on a CPU, all such strips of a row

// The place along an axis that a tap reads, or -1.
INLINE long place_of(long output, long tap, long size, long stride, long before, long dilation) {
    const long spread = output + before - tap * dilation;
    const long place = !TRANSPOSED ? output * stride - before + tap * dilation : spread % stride ? -1 : spread / stride;
    return place < size ? place : -1;
}
#define PLACE(A, output, tap) place_of(output, tap, INPUT_##A, STRIDES_##A, BEFORE_##A, DILATION_##A)

// Declares the batch indices of src and of one filter's weights, for each row of taps that exists.
#define EACH_ROW_OF_TAPS(b)                                                                       \
    _Pragma("unroll 1") for (idx taps = 0, line; taps < KERNEL_D * KERNEL_H; taps++)              \
        if ((line = line_of(b, taps)) >= 0)

INLINE idx line_of(idx b, idx taps) {
    const long d = PLACE(D, (uidx)b / OUTPUT_H % OUTPUT_D, (uidx)taps / KERNEL_H);
    const long h = PLACE(H, (uidx)b % OUTPUT_H, (uidx)taps % KERNEL_H);
    return d < 0 || h < 0 ? -1 : ((uidx)b / OUTPUT_H / OUTPUT_D * INPUT_D + d) * INPUT_H + h;
}

#ifdef STRIP
#if SUMS_INTEGERS
typedef int8 sum8;
#define convert_sum8 convert_int8
#else
typedef real8 sum8;
#define convert_sum8(x) (x)
#endif

#define SPAN ((STRIP - 1) * STRIDES_W + (KERNEL_W - 1) * DILATION_W + 1)
// With wide gaps, neighbours share no inputs.
#define SHARES_INPUTS (SPAN <= STRIP * KERNEL_W)

INLINE sum8 centred_src(PARAMS, idx line, long w, idx n) {
    if (w < 0 || w >= INPUT_W) return 0;
    return convert_sum8(src_load8(line, w, n) - src_zero_points_load8(0, 0, n));
}

INLINE void convolve_strip(PARAMS, idx b, idx m, idx n) {
    const long first = (long)m * STRIDES_W - BEFORE_W;
    sum8 sums[STRIP];
#pragma unroll
    for (int s = 0; s < STRIP; s++) sums[s] = 0;
    EACH_ROW_OF_TAPS(b) {
        sum8 inputs[SHARES_INPUTS ? SPAN : 1];
#pragma unroll
        for (int i = 0; i < SPAN * SHARES_INPUTS; i++) inputs[i] = centred_src(ARGS, line, first + i, n);
#pragma unroll
        for (int k = 0; k < KERNEL_W; k++) {
            const sum8 weights = convert_sum8(weights_load8(taps, k, n) - weights_zero_points_load8(0, 0, n));
#pragma unroll
            for (int s = 0; s < STRIP; s++) {
                const long i = (long)s * STRIDES_W + (long)k * DILATION_W;
                sums[s] += weights * (SHARES_INPUTS ? inputs[i] : centred_src(ARGS, line, first + i, n));
            }
        }
    }
#pragma unroll
    for (int s = 0; s < STRIP; s++) {
        if (m + s >= M) break;
#if EXACT_SUMS
        dst_put8(b, m + s, n, sums[s]);
#else
        store_result8(convert_real8(sums[s]) * src_scales_load(0, 0, 0) * weights_scales_load8(0, 0, n), b, m + s, n);
#endif
    }
}

kernel void depthwise(PARAMS) {
#if BY_ROWS
    for (idx m = 0; m < M; m += STRIP)
        for (idx n = 0; n < N; n += 8) convolve_strip(ARGS, get_global_id(0), m, n);
#else
    const ulong strip = get_global_id(0) / (N / 8), b = strip / CEIL_DIV(OUTPUT_W, STRIP);
    if (b < BATCH) convolve_strip(ARGS, b, strip % CEIL_DIV(OUTPUT_W, STRIP) * STRIP, get_global_id(0) % (N / 8) * 8);
#endif
}

#else
#if SUMS_INTEGERS
typedef long sum_t;
#define LOAD(tensor, b, i, j) ((sum_t)tensor##_load_int(b, i, j))
#else
typedef real sum_t;
#define LOAD(tensor, b, i, j) tensor##_load(b, i, j)
#endif

kernel void convolution_ref(PARAMS) {
    const long item = get_global_id(0);
    if (item >= (long)BATCH * M * N) return;
    const idx n = item % N, m = item / N % M, b = item / N / M, group = n / GROUP_OUTPUTS;
    const idx filter = n % GROUP_OUTPUTS * GROUP_INPUTS * KERNEL_D * KERNEL_H;
    sum_t sum = 0;
    EACH_ROW_OF_TAPS(b)
        for (idx k = 0; k < KERNEL_W; k++)
            for (idx c = 0, w = max(PLACE(W, m, k), -1L); c < GROUP_INPUTS && w >= 0; c++) {
                const idx channel = group * GROUP_INPUTS + c, row = filter + c * KERNEL_D * KERNEL_H + taps;
                sum += (LOAD(src, line, w, channel) - LOAD(src_zero_points, 0, 0, channel)) *
                       (LOAD(weights, row, k, group) - LOAD(weights_zero_points, filter, 0, group));
            }
#if EXACT_SUMS
    dst_put(dst_offset(b, m, n), (int)clamp(sum, (long)INT_MIN, (long)INT_MAX));
#else
    store_result((real)sum * src_scales_load(0, 0, 0) * weights_scales_load(filter, 0, group), b, m, n);
#endif
}
#endif
