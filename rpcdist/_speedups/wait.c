/* Waits for a condition in shared memory: first by polling, then asleep on a futex. */
#include "speedups.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define SECOND 1000000000

/* A spin yields the core after this long, in case the scheduler has put the peer on the same one. */
#define PURE_SPIN_NS 4000
#define TESTS_PER_CLOCK_READ 32

int64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * SECOND + now.tv_nsec;
}

static void relax(void)
{
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

bool poll_until(condition ready, void *argument, bool may_spin, int64_t ns)
{
    int64_t start = 0;
    for (;;) {
        for (int tests = may_spin ? TESTS_PER_CLOCK_READ : 1; tests; tests--) {
            if (ready(argument))
                return true;
            relax();
        }
        int64_t now = now_ns();
        start = start ? start : now;
        if (now - start >= ns)
            return false;
        if (!may_spin || now - start > PURE_SPIN_NS)
            sched_yield();
    }
}

/* Each side writes, fences and then reads what the other wrote, so at least one of them sees the other. */

void ring_bell(struct bell *bell)
{
    atomic_thread_fence(memory_order_seq_cst);
    if (atomic_load_explicit(&bell->sleepers, memory_order_relaxed)) {
        atomic_fetch_add(&bell->rings, 1);
        syscall(SYS_futex, &bell->rings, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    }
}

bool sleep_on_bell(struct bell *bell, condition ready, void *argument, int64_t ns)
{
    uint32_t rings = atomic_load(&bell->rings);
    atomic_fetch_add(&bell->sleepers, 1);
    atomic_thread_fence(memory_order_seq_cst);
    if (ns > 0 && !ready(argument)) {
        struct timespec limit = {ns / SECOND, ns % SECOND};
        syscall(SYS_futex, &bell->rings, FUTEX_WAIT, rings, &limit, NULL, 0);
    }
    atomic_fetch_sub(&bell->sleepers, 1);
    return ready(argument);
}
