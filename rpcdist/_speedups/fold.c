/* The arithmetic of reductions, with the same bits as `Reducer` in _collectives/algorithms/reduce_ops.py gives.
 *
 * Each fold is one plain loop, which the compiler vectorises twice on x86-64: for any CPU, and for one with AVX2.
 */
#include "speedups.h"

#if defined(__FAST_MATH__) || __FLT_EVAL_METHOD__ == 2
#error "With -ffast-math or x87 arithmetic, reductions would give other bits than a worker without this module gets."
#endif

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2,f16c")))
#endif

#define INLINE static inline __attribute__((always_inline))

/* The output is either apart from an input or the same memory, so no turn of a loop depends on another. */
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

#define BLOCK_BYTES 4096     /* of running totals, which stay in the first cache while the inputs pass */
#define KEEP_GIL_BYTES 32768 /* a shorter fold takes less time than handing over the GIL */

/* Elements. `load_T` gives element i in the type that it is accumulated in, and `store_T` rounds it back. */

#define PLAIN(name, type, finished)                                                                                    \
    typedef type name##_t;                                                                                             \
    INLINE type load_##name(const char *from, size_t i)                                                                \
    {                                                                                                                  \
        type x;                                                                                                        \
        memcpy(&x, from + i * sizeof x, sizeof x);                                                                     \
        return x;                                                                                                      \
    }                                                                                                                  \
    INLINE void store_##name(char *to, size_t i, type x)                                                               \
    {                                                                                                                  \
        x = finished;                                                                                                  \
        memcpy(to + i * sizeof x, &x, sizeof x);                                                                       \
    }

PLAIN(i8, int8_t, x)
PLAIN(i16, int16_t, x)
PLAIN(i32, int32_t, x)
PLAIN(i64, int64_t, x)
PLAIN(u8, uint8_t, x)
PLAIN(u16, uint16_t, x)
PLAIN(u32, uint32_t, x)
PLAIN(u64, uint64_t, x)
PLAIN(f32, float, x == x ? x : __builtin_nanf(""))
PLAIN(f64, double, x == x ? x : __builtin_nan(""))

/* numpy takes any byte but 0 as true. */
typedef uint8_t flag_t;
INLINE flag_t load_flag(const char *from, size_t i) { return from[i] != 0; }
INLINE void store_flag(char *to, size_t i, flag_t x) { to[i] = (char)x; }

#define COMPLEX(name, part)                                                                                            \
    typedef struct { part##_t re, im; } name##_t;                                                                      \
    INLINE name##_t load_##name(const char *from, size_t i)                                                            \
    {                                                                                                                  \
        return (name##_t){load_##part(from, 2 * i), load_##part(from, 2 * i + 1)};                                     \
    }                                                                                                                  \
    INLINE void store_##name(char *to, size_t i, name##_t x)                                                           \
    {                                                                                                                  \
        store_##part(to, 2 * i, x.re);                                                                                 \
        store_##part(to, 2 * i + 1, x.im);                                                                             \
    }

COMPLEX(c64, f32)
COMPLEX(c128, f64)

INLINE uint32_t bits_of(float x) { return load_u32((const char *)&x, 0); }
INLINE float float_of(uint32_t bits) { return load_f32((const char *)&bits, 0); }

/* `condition ? yes : no`, in a form that the compiler does not turn into a branch. */
INLINE uint32_t choose(bool condition, uint32_t yes, uint32_t no) { return no ^ ((yes ^ no) & -(uint32_t)condition); }

/* Drops the low bits, rounding to the nearest and ties to even. */
INLINE uint32_t round_off(uint32_t bits, int low) { return (bits + (1u << (low - 1)) - 1 + (bits >> low & 1)) >> low; }

INLINE float load_bf16(const char *from, size_t i) { return float_of((uint32_t)load_u16(from, i) << 16); }

INLINE void store_bf16(char *to, size_t i, float x)
{
    store_u16(to, i, round_off(choose(x == x, bits_of(x), 0x7fc00000), 16));
}

#define REBIAS ((127u - 15) << 23) /* between the exponents of float32 and float16 */

/* The last bit of 0.5f is worth 2^-24, as that of a subnormal float16 is. So adding 0.5f converts and rounds those. */

INLINE float load_f16(const char *from, size_t i)
{
    uint32_t half = load_u16(from, i), size = half & 0x7fff;
    uint32_t normal = (size << 13) + choose(size >= 0x7c00, 2 * REBIAS, REBIAS);
    uint32_t subnormal = bits_of(float_of(bits_of(0.5f) + size) - 0.5f);
    return float_of((half & 0x8000) << 16 | choose(size < 0x400, subnormal, normal));
}

INLINE void store_f16(char *to, size_t i, float x)
{
    uint32_t size = bits_of(x) & 0x7fffffff;
    uint32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
    uint32_t half = choose(size < bits_of(0x1p-14f), subnormal, round_off(size - REBIAS, 13));
    half = choose(size >= bits_of(0x1p16f), 0x7c00, half) | (bits_of(x) >> 16 & 0x8000);
    store_u16(to, i, choose(x == x, half, 0x7e00));
}

/* Ops, on the running total `a` and the next input `b`, and what a mean makes of the last total. */

#define ADD (a + b)
#define MULTIPLY (a * b)
#define WRAPPING_MULTIPLY (1u * a * b) /* without 1u, two uint16_t would overflow an int */
#define LESSER (a < b ? a : b)
#define GREATER (a > b ? a : b)
#define NAN_OR_LESSER ((a != a) | (a < b) ? a : b)
#define NAN_OR_GREATER ((a != a) | (a > b) ? a : b)
#define COMPLEX_ADD ((item){a.re + b.re, a.im + b.im})
#define COMPLEX_MULTIPLY ((item){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re})

#define DIVIDED (a / (item)count)
/* This is how numpy divides by count + 0j. The zeros matter to infinities and to signed zeros. */
#define COMPLEX_DIVIDED                                                                                                \
    ((item){(a.re + a.im * 0) * (1 / (__typeof__(a.re))count), (a.im - a.re * 0) * (1 / (__typeof__(a.re))count)})

/* Folds. */

#define PARAMETERS void *out, const void *const *inputs, size_t count, size_t elements

/* Combines `n` elements of two arrays. */
typedef void step_function(char *to, const char *left, const char *right, size_t n, size_t count);

/* Two inputs take one step. More are taken a block at a time, with `last` for the last input and `step` before it. */
static void fold_in_steps(PARAMETERS, size_t itemsize, step_function *step, step_function *last)
{
    if (count == 1) {
        memmove(out, inputs[0], elements * itemsize);
    } else if (count == 2) {
        last(out, inputs[0], inputs[1], elements, count);
    } else {
        _Alignas(CACHE_LINE) char totals[BLOCK_BYTES];
        for (size_t at = 0, n; elements; at += n * itemsize, elements -= n) {
            n = elements * itemsize > BLOCK_BYTES ? BLOCK_BYTES / itemsize : elements;
            const char *left = (const char *)inputs[0] + at;
            for (size_t k = 1; k < count - 1; k++, left = totals)
                step(totals, left, (const char *)inputs[k] + at, n, count);
            last((char *)out + at, totals, (const char *)inputs[count - 1] + at, n, count);
        }
    }
}

#define FOLD_FOR(cpu, attributes, name, type, earlier, combined, finished)                                             \
    attributes __attribute__((noinline)) static void name##_step##cpu(                                                 \
        char *to, const char *left, const char *right, size_t n, size_t count)                                         \
    {                                                                                                                  \
        typedef type##_t item;                                                                                         \
        (void)count;                                                                                                   \
        INDEPENDENT for (size_t i = 0; i < n; i++) {                                                                   \
            item a = load_##type(left, i), b = load_##type(right, i);                                                  \
            a = combined;                                                                                              \
            store_##type(to, i, finished);                                                                             \
        }                                                                                                              \
    }                                                                                                                  \
    static void name##cpu(PARAMETERS)                                                                                  \
    {                                                                                                                  \
        fold_in_steps(out, inputs, count, elements, sizeof(type##_t), earlier##_step##cpu, name##_step##cpu);          \
    }

/* Folds float16 or bfloat16 from the element `start` on, by the steps of float32. */
static void fold_widened(PARAMETERS, size_t start, enum dtype dtype, step_function *step, step_function *last)
{
    if (count == 1) {
        memmove(out, inputs[0], elements * 2);
        return;
    }
    enum { BLOCK = BLOCK_BYTES / sizeof(float) };
    float totals[BLOCK], next[BLOCK];
    for (size_t n; start < elements; start += n) {
        n = elements - start > BLOCK ? BLOCK : elements - start;
        for (size_t k = 0; k < count; k++) {
            const char *from = (const char *)inputs[k] + 2 * start;
            for (size_t i = 0; i < n; i++)
                next[i] = dtype == FLOAT16 ? load_f16(from, i) : load_bf16(from, i);
            if (k)
                (k < count - 1 ? step : last)((char *)totals, (char *)totals, (char *)next, n, count);
            else
                memcpy(totals, next, n * sizeof(float));
        }
        for (size_t i = 0; i < n; i++)
            (dtype == FLOAT16 ? store_f16 : store_bf16)((char *)out + 2 * start, i, totals[i]);
    }
}

#define WIDENED_FOLD(name, dtype, step, last)                                                                          \
    static void name(PARAMETERS) { fold_widened(out, inputs, count, elements, 0, dtype, step, last); }

#ifdef AVX2

/* Compilers do not vectorise with the instructions that convert float16, so the loop for halves is written out. */

#define LANES 16
typedef uint32_t words __attribute__((vector_size(32)));

/* Sixteen halves as float32: of float16 the first and the last eight, and of bfloat16 the even and the odd ones. */
struct halves {
    __m256 part[2];
};

AVX2 INLINE struct halves load_halves(enum dtype dtype, const void *input, size_t i)
{
    const char *from = (const char *)input + 2 * i;
    if (dtype == FLOAT16)
        return (struct halves){{_mm256_cvtph_ps(_mm_loadu_si128((const void *)from)),
                                _mm256_cvtph_ps(_mm_loadu_si128((const void *)(from + 16)))}};
    words pairs = (words)_mm256_loadu_si256((const void *)from);
    return (struct halves){{(__m256)(pairs << 16), (__m256)(pairs & 0xffff0000)}};
}

AVX2 INLINE void store_halves(enum dtype dtype, char *to, struct halves x)
{
    if (dtype == FLOAT16) {
        _mm_storeu_si128((void *)to, _mm256_cvtps_ph(x.part[0], _MM_FROUND_TO_NEAREST_INT));
        _mm_storeu_si128((void *)(to + 16), _mm256_cvtps_ph(x.part[1], _MM_FROUND_TO_NEAREST_INT));
        return;
    }
    words even = (words)x.part[0], odd = (words)x.part[1];
    even += 0x7fff + (even >> 16 & 1);
    odd += 0x7fff + (odd >> 16 & 1);
    _mm256_storeu_si256((void *)to, (__m256i)(even >> 16 | (odd & 0xffff0000)));
}

AVX2 INLINE __m256 find_nans(__m256 x) { return _mm256_cmp_ps(x, x, _CMP_UNORD_Q); }

AVX2 INLINE __m256 combine(enum fold_op op, __m256 a, __m256 b)
{
    if (op == MIN || op == MAX) /* these instructions give `b` if either is a NaN; all bits set is a NaN too */
        return _mm256_or_ps(op == MIN ? _mm256_min_ps(a, b) : _mm256_max_ps(a, b), find_nans(a));
    return op == PROD ? _mm256_mul_ps(a, b) : _mm256_add_ps(a, b);
}

/* Returns how many of the elements it has folded. */
AVX2 INLINE size_t fold_halves(PARAMETERS, enum dtype dtype, enum fold_op op)
{
    const void *first = inputs[0];
    size_t i = 0;
    for (; i + LANES <= elements; i += LANES) {
        struct halves a = load_halves(dtype, first, i);
        for (size_t k = 1; k < count; k++) {
            struct halves b = load_halves(dtype, inputs[k], i);
            a = (struct halves){{combine(op, a.part[0], b.part[0]), combine(op, a.part[1], b.part[1])}};
        }
        for (int j = 0; j < 2; j++) {
            __m256 total = a.part[j];
            if (op == MEAN)
                total = _mm256_div_ps(total, _mm256_set1_ps((float)count));
            a.part[j] = _mm256_blendv_ps(total, _mm256_set1_ps(__builtin_nanf("")), find_nans(total));
        }
        store_halves(dtype, (char *)out + 2 * i, a);
    }
    return i;
}

#define HALF_FOLD(name, dtype, op, step, last)                                                                         \
    WIDENED_FOLD(name, dtype, step, last)                                                                              \
    AVX2 static void name##_avx2(PARAMETERS)                                                                           \
    {                                                                                                                  \
        size_t done = count == 2  ? fold_halves(out, inputs, 2, elements, dtype, op)                                   \
                      : count > 2 ? fold_halves(out, inputs, count, elements, dtype, op)                               \
                                  : 0;                                                                                 \
        fold_widened(out, inputs, count, elements, done, dtype, step, last);                                           \
    }
#define FOLD_AFTER(...) FOLD_FOR(, , __VA_ARGS__) FOLD_FOR(_avx2, AVX2, __VA_ARGS__)
#define BOTH(name) {name, name##_avx2}

#else

#define HALF_FOLD(name, dtype, op, step, last) WIDENED_FOLD(name, dtype, step, last)
#define FOLD_AFTER(...) FOLD_FOR(, , __VA_ARGS__)
#define BOTH(name) {name, name}

#endif

/* FOLD_AFTER takes all inputs but the last with the step of an earlier fold. */
#define FOLD(name, type, combined) FOLD_AFTER(name, type, name, combined, a)

/* Signed integers share the folds of unsigned ones, which wrap, except to compare. */
#define INTEGER_FOLDS(bits)                                                                                            \
    FOLD(sum_u##bits, u##bits, ADD)                                                                                    \
    FOLD(prod_u##bits, u##bits, WRAPPING_MULTIPLY)                                                                     \
    FOLD(min_u##bits, u##bits, LESSER)                                                                                 \
    FOLD(max_u##bits, u##bits, GREATER)                                                                                \
    FOLD(min_i##bits, i##bits, LESSER)                                                                                 \
    FOLD(max_i##bits, i##bits, GREATER)                                                                                \
    FOLD(and_u##bits, u##bits, a & b)                                                                                  \
    FOLD(or_u##bits, u##bits, a | b)                                                                                   \
    FOLD(xor_u##bits, u##bits, a ^ b)
#define INTEGER_ROW(sign, bits)                                                                                        \
    {[SUM] = BOTH(sum_u##bits), [PROD] = BOTH(prod_u##bits), [MIN] = BOTH(min_##sign##bits),                           \
     [MAX] = BOTH(max_##sign##bits), [AND] = BOTH(and_u##bits), [OR] = BOTH(or_u##bits), [XOR] = BOTH(xor_u##bits)}

#define FLOAT_FOLDS(type)                                                                                              \
    FOLD(sum_##type, type, ADD)                                                                                        \
    FOLD(prod_##type, type, MULTIPLY)                                                                                  \
    FOLD(min_##type, type, NAN_OR_LESSER)                                                                              \
    FOLD(max_##type, type, NAN_OR_GREATER)                                                                             \
    FOLD_AFTER(mean_##type, type, sum_##type, ADD, DIVIDED)
#define HALF_FOLDS(type, dtype)                                                                                        \
    HALF_FOLD(sum_##type, dtype, SUM, sum_f32_step, sum_f32_step)                                                      \
    HALF_FOLD(prod_##type, dtype, PROD, prod_f32_step, prod_f32_step)                                                  \
    HALF_FOLD(min_##type, dtype, MIN, min_f32_step, min_f32_step)                                                      \
    HALF_FOLD(max_##type, dtype, MAX, max_f32_step, max_f32_step)                                                      \
    HALF_FOLD(mean_##type, dtype, MEAN, sum_f32_step, mean_f32_step)
#define FLOAT_ROW(type)                                                                                                \
    {[SUM] = BOTH(sum_##type), [PROD] = BOTH(prod_##type), [MIN] = BOTH(min_##type), [MAX] = BOTH(max_##type),         \
     [MEAN] = BOTH(mean_##type)}

#define COMPLEX_FOLDS(type)                                                                                            \
    FOLD(sum_##type, type, COMPLEX_ADD)                                                                                \
    FOLD(prod_##type, type, COMPLEX_MULTIPLY)                                                                          \
    FOLD_AFTER(mean_##type, type, sum_##type, COMPLEX_ADD, COMPLEX_DIVIDED)
#define COMPLEX_ROW(type) {[SUM] = BOTH(sum_##type), [PROD] = BOTH(prod_##type), [MEAN] = BOTH(mean_##type)}

FOLD(and_flag, flag, a & b)
FOLD(or_flag, flag, a | b)
FOLD(xor_flag, flag, a ^ b)
INTEGER_FOLDS(8)
INTEGER_FOLDS(16)
INTEGER_FOLDS(32)
INTEGER_FOLDS(64)
FLOAT_FOLDS(f32)
FLOAT_FOLDS(f64)
HALF_FOLDS(f16, FLOAT16)
HALF_FOLDS(bf16, BFLOAT16)
COMPLEX_FOLDS(c64)
COMPLEX_FOLDS(c128)

/* The last index is whether the CPU has AVX2 and F16C. */
static const fold_function folds[DTYPE_COUNT][OP_COUNT][2] = {
    [BOOL] = {[MIN] = BOTH(and_flag), [MAX] = BOTH(or_flag), [AND] = BOTH(and_flag), [OR] = BOTH(or_flag),
              [XOR] = BOTH(xor_flag)},
    [INT8] = INTEGER_ROW(i, 8),
    [INT16] = INTEGER_ROW(i, 16),
    [INT32] = INTEGER_ROW(i, 32),
    [INT64] = INTEGER_ROW(i, 64),
    [UINT8] = INTEGER_ROW(u, 8),
    [UINT16] = INTEGER_ROW(u, 16),
    [UINT32] = INTEGER_ROW(u, 32),
    [UINT64] = INTEGER_ROW(u, 64),
    [FLOAT16] = FLOAT_ROW(f16),
    [BFLOAT16] = FLOAT_ROW(bf16),
    [FLOAT32] = FLOAT_ROW(f32),
    [FLOAT64] = FLOAT_ROW(f64),
    [COMPLEX64] = COMPLEX_ROW(c64),
    [COMPLEX128] = COMPLEX_ROW(c128),
};

static bool has_avx2;

static fold_function choose_fold(enum fold_op op, enum dtype dtype, bool use_avx2)
{
    if ((unsigned)op >= OP_COUNT || (unsigned)dtype >= DTYPE_COUNT)
        return NULL;
#ifndef __x86_64__
    /* Of 0.0 and -0.0, numpy keeps the later on x86-64, as these folds do. On other CPUs it has other rules. */
    if ((op == MIN || op == MAX) && dtype >= FLOAT16)
        return NULL;
#endif
#if defined(__FMA__) || defined(__ARM_FEATURE_COMPLEX)
    /* Given the instructions, some compilers fuse a complex product in spite of -ffp-contract=off. */
    if (op == PROD && dtype >= COMPLEX64)
        return NULL;
#endif
    return folds[dtype][op][use_avx2];
}

fold_function find_fold(enum fold_op op, enum dtype dtype) { return choose_fold(op, dtype, has_avx2); }

/* Returns 1 if it has folded, or 0 if it cannot, or -1 with an exception. `arrays` has room for the output too. */
static int fold_arrays(int op, PyObject *out, PyObject *inputs, bool use_avx2, struct array *arrays, const void **data)
{
    Py_ssize_t count = PyTuple_Size(inputs);
    struct array *target = &arrays[count];
    int status = take_array(out, true, target);
    fold_function function = status == 1 ? choose_fold(op, target->dtype, use_avx2) : NULL;
    if (!function)
        return status < 0 ? -1 : 0;
    for (Py_ssize_t k = 0; k < count; k++) {
        if ((status = take_array(PyTuple_GetItem(inputs, k), false, &arrays[k])) != 1)
            return status;
        if (arrays[k].dtype != target->dtype || arrays[k].nbytes != target->nbytes)
            return 0;
        uintptr_t from = (uintptr_t)arrays[k].data, to = (uintptr_t)target->data;
        if (from != to && (from < to ? to - from : from - to) < (uint64_t)target->nbytes)
            return 0; /* they overlap in part */
        data[k] = arrays[k].data;
    }
    PyThreadState *released = target->nbytes > KEEP_GIL_BYTES / count ? PyEval_SaveThread() : NULL;
    function(target->data, data, count, target->nbytes / itemsize_of[target->dtype]);
    if (released)
        PyEval_RestoreThread(released);
    return 1;
}

static PyObject *fold(PyObject *Py_UNUSED(module), PyObject *args)
{
    int op, portable = false;
    PyObject *out, *inputs;
    if (!PyArg_ParseTuple(args, "iOO!|p", &op, &out, &PyTuple_Type, &inputs, &portable))
        return NULL;
    Py_ssize_t count = PyTuple_Size(inputs);
    if (!count)
        Py_RETURN_FALSE;
    struct array *arrays = PyMem_Calloc(count + 1, sizeof *arrays);
    const void **data = PyMem_Calloc(count, sizeof *data);
    int status = arrays && data ? fold_arrays(op, out, inputs, has_avx2 && !portable, arrays, data) : -1;
    if (!arrays || !data)
        PyErr_NoMemory();
    for (Py_ssize_t k = 0; arrays && k <= count; k++)
        release_array(&arrays[k]);
    PyMem_Free(arrays);
    PyMem_Free(data);
    return status < 0 ? NULL : PyBool_FromLong(status);
}

int add_fold(PyObject *module)
{
#ifdef AVX2
    unsigned eax, ebx, ecx, edx;
    has_avx2 = __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
#endif
    static PyMethodDef functions[] = {{"fold", fold, METH_VARARGS, NULL}, {0}};
    return PyModule_AddFunctions(module, functions);
}
