// The eltwise and binary algorithms. `x` and `y` are variables of type T, which the caller
// declares as real or real8; `a` and `b` are the scalars alpha and beta.

#if NVIDIA_SM && !USES_F64
// The special-function unit is good to a few ulp, at a fraction of the cost of exp and a division.
INLINE float logistic1(float x) {
    float power, result;
    __asm__("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -M_LOG2E_F));
    __asm__("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.0f + power));
    return result;
}
static __attribute__((overloadable, always_inline)) float logistic(float x) { return logistic1(x); }
static __attribute__((overloadable, always_inline)) float8 logistic(float8 x) {
    return EACH_LANE(float8, logistic1, x);
}
#else
#define logistic(x) ((T)1 / ((T)1 + exp(-(x))))
#endif

// Unlike clamp, this keeps NaN.
#define CLIP(x, low, high) ((x) < (T)(low) ? (T)(low) : (x) > (T)(high) ? (T)(high) : (x))

#define eltwise_abs(x, a, b) fabs(x)
#define eltwise_clip(x, a, b) CLIP(x, a, b)
#define eltwise_elu(x, a, b) (x > (T)0 ? x : a * expm1(x))
#define eltwise_erf(x, a, b) erf(x)
#define eltwise_exp(x, a, b) exp(x)
#define eltwise_gelu_erf(x, a, b) (REAL(0.5) * x * erfc(x * REAL(-0.7071067811865476)))
#define eltwise_gelu_tanh(x, a, b) \
    (x * logistic(REAL(1.5957691216057308) * x * ((T)1 + REAL(0.044715) * x * x)))
#define eltwise_hardsigmoid(x, a, b) CLIP(a * x + b, 0, 1)
#define eltwise_hardswish(x, a, b) (x * CLIP(a * x + b, 0, 1))
#define eltwise_linear(x, a, b) (a * x + b)
#define eltwise_log(x, a, b) log(x)
#define eltwise_logistic(x, a, b) logistic(x)
#define eltwise_mish(x, a, b) (x * tanh(log1p(exp(x))))
#define eltwise_pow(x, a, b) (a * pow(x, (T)b))
#define eltwise_relu(x, a, b) (x < (T)0 ? (a == 0 ? (T)0 : a * x) : x)
#define eltwise_round(x, a, b) rint(x)
#define eltwise_soft_relu(x, a, b) (a * x >= (T)REAL(88.72) ? x : log1p(exp(a * x)) / a)
#define eltwise_sqrt(x, a, b) sqrt(x)
#define eltwise_square(x, a, b) (x * x)
#define eltwise_swish(x, a, b) (x * logistic(a * x))
#define eltwise_tanh(x, a, b) tanh(x)

#define binary_add(x, y) (x + y)
#define binary_sub(x, y) (x - y)
#define binary_mul(x, y) (x * y)
#define binary_div(x, y) (x / y)
#define binary_min(x, y) (x < y || x != x ? x : y)
#define binary_max(x, y) (x > y || x != x ? x : y)
#define binary_eq(x, y) (x == y ? (T)1 : (T)0)
#define binary_ne(x, y) (x != y ? (T)1 : (T)0)
#define binary_lt(x, y) (x < y ? (T)1 : (T)0)
#define binary_le(x, y) (x <= y ? (T)1 : (T)0)
#define binary_gt(x, y) (x > y ? (T)1 : (T)0)
#define binary_ge(x, y) (x >= y ? (T)1 : (T)0)
