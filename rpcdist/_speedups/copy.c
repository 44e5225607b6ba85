/* Copies that avoid the slow cases of memcpy on x86-64. None of this needs the GIL. */
#include "speedups.h"

#ifdef __x86_64__
#include <emmintrin.h>

#define LONG_BYTES 2048 /* memcpy uses the string instruction from about here on */

/* On AMD CPUs, that instruction takes up to 15 times as long if the target is just ahead within its page. */
static bool has_4k_aliasing(uintptr_t target, uintptr_t source) { return (target - source - 1) % 4096 < 31; }

static inline void copy_lines(char *target, const char *source, size_t nbytes, bool bypasses_cache)
{
    size_t done = -(uintptr_t)target % CACHE_LINE;
    memcpy(target, source, done);
    for (; done + CACHE_LINE <= nbytes; done += CACHE_LINE) {
        __m128i line[4], *to = (__m128i *)(target + done);
        for (int i = 0; i < 4; i++)
            line[i] = _mm_loadu_si128((const __m128i *)(source + done) + i);
        __asm__("" ::: "memory"); /* keeps the loads first, and the compiler from making a memcpy of the loop */
        for (int i = 0; i < 4; i++)
            if (bypasses_cache)
                _mm_stream_si128(to + i, line[i]);
            else
                _mm_store_si128(to + i, line[i]);
    }
    memcpy(target + done, source + done, nbytes - done);
}

void copy_bytes(void *target, const void *source, size_t nbytes)
{
    if (nbytes >= LONG_BYTES && has_4k_aliasing((uintptr_t)target, (uintptr_t)source))
        copy_lines(target, source, nbytes, false);
    else
        memcpy(target, source, nbytes);
}

void copy_past_cache(void *target, const void *source, size_t nbytes)
{
    if (nbytes < LONG_BYTES) {
        memcpy(target, source, nbytes);
        return;
    }
    copy_lines(target, source, nbytes, true);
    _mm_sfence();
}

#else

void copy_bytes(void *target, const void *source, size_t nbytes) { memcpy(target, source, nbytes); }

void copy_past_cache(void *target, const void *source, size_t nbytes) { memcpy(target, source, nbytes); }

#endif

#define TIMED_BYTES (16 << 10)
#define COPIES_PER_TRIAL 32

/* Writing over lines that the reader's core holds is fast if the two cores share a cache, and up to four times slower
   if they do not. Then it is better to go through main memory. A scheduler or hypervisor may move either end at any
   time, so each copy is timed, and now and then one tries the other way. */
void copy_to_other_core(struct copy_costs *costs, void *target, const void *source, size_t nbytes)
{
    if (nbytes < TIMED_BYTES) {
        copy_bytes(target, source, nbytes);
        return;
    }
    bool is_trial = ++costs->copies % COPIES_PER_TRIAL == 0;
    bool bypasses_cache = (costs->ns_per_byte[true] < costs->ns_per_byte[false]) != is_trial;
    int64_t start = now_ns();
    (bypasses_cache ? copy_past_cache : copy_bytes)(target, source, nbytes);
    float *known = &costs->ns_per_byte[bypasses_cache], cost = (float)(now_ns() - start) / (float)nbytes;
    /* One slow copy may just have been preempted. */
    *known = is_trial || !*known ? cost : Py_MIN(cost, 1.25f * *known);
}
