// The derivatives of the eltwise algorithms, in the terms of eltwise.h. At a kink they take the
// side that oneDNN takes. The _from_dst forms are given the function's value in place of its input.

// s(x) * (1 - s(x)), without the cancellation.
#define LOGISTIC_SLOPE(x) (logistic(x) * logistic(-(x)))
#define GELU_INNER(x, cubic) (REAL(1.5957691216057308) * x * ((T)1 + cubic * REAL(0.044715) * x * x))
// The derivative of x * s(u(x)), given u and x * u'.
#define GATED_SLOPE(u, x_du) \
    (logistic(u) + (LOGISTIC_SLOPE(u) == (T)0 ? (T)0 : (x_du) * LOGISTIC_SLOPE(u)))
#define TANH_SLOPE(x) (4 * LOGISTIC_SLOPE(2 * (x)))

#define slope_abs(x, a, b) sign(x)
#define slope_clip(x, a, b) (x > (T)a && x <= (T)b ? (T)1 : (T)0)
#define slope_clip_v2(x, a, b) (x > (T)a && x < (T)b ? (T)1 : (T)0)
#define slope_elu(x, a, b) (x > (T)0 ? (T)1 : a * exp(x))
#define slope_erf(x, a, b) (REAL(1.1283791670955126) * exp(-x * x))
#define slope_exp(x, a, b) exp(x)
#define slope_gelu_erf(x, a, b) \
    (REAL(0.5) * erfc(x * REAL(-0.7071067811865476)) + \
     x * exp(REAL(-0.5) * x * x) * REAL(0.3989422804014327))
#define slope_gelu_tanh(x, a, b) GATED_SLOPE(GELU_INNER(x, 1), GELU_INNER(x, 3))
#define slope_hardsigmoid(x, a, b) (a * x + b > (T)0 && a * x + b < (T)1 ? (T)a : (T)0)
#define slope_hardswish(x, a, b) (a * x + b <= (T)0 ? (T)0 : a * x + b >= (T)1 ? (T)1 : 2 * a * x + b)
#define slope_linear(x, a, b) ((T)a)
#define slope_log(x, a, b) ((T)1 / x)
#define slope_logistic(x, a, b) LOGISTIC_SLOPE(x)
#define slope_mish(x, a, b) (tanh(log1p(exp(x))) + x * logistic(x) * TANH_SLOPE(log1p(exp(x))))
#define slope_pow(x, a, b) (b == 0 ? (T)0 : a * b * pow(x, (T)(b - 1)))
#define slope_relu(x, a, b) (x > (T)0 ? (T)1 : (T)a)
#define slope_soft_relu(x, a, b) logistic(a * x)
#define slope_sqrt(x, a, b) (REAL(0.5) / sqrt(x))
#define slope_square(x, a, b) (2 * x)
#define slope_swish(x, a, b) GATED_SLOPE(a * x, a * x)
#define slope_tanh(x, a, b) TANH_SLOPE(x)

#define slope_clip_v2_from_dst slope_clip_v2
#define slope_elu_from_dst(y, a, b) (y > (T)0 ? (T)1 : y + a)
#define slope_exp_from_dst(y, a, b) y
#define slope_logistic_from_dst(y, a, b) (y * ((T)1 - y))
#define slope_relu_from_dst slope_relu
#define slope_sqrt_from_dst(y, a, b) (REAL(0.5) / y)
#define slope_tanh_from_dst(y, a, b) (((T)1 - y) * ((T)1 + y))
