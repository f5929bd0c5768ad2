// All that the kernels ask of the operating system: to sleep until a word changes, and to give a core away.
#pragma once

#include <stdint.h>

#ifdef _WIN32

// Declared here, since the build has no C runtime and none of its headers.
__declspec(dllimport) int WaitOnAddress(volatile void *address, void *expected, uint64_t size, uint32_t milliseconds);
__declspec(dllimport) void WakeByAddressAll(void *address);
__declspec(dllimport) int SwitchToThread(void);

static inline void sleep_while_equal(_Atomic uint32_t *word, uint32_t value) {
    WaitOnAddress((void *)word, &value, sizeof value, UINT32_MAX);
}

static inline void wake_sleepers(_Atomic uint32_t *word) { WakeByAddressAll((void *)word); }

static inline void yield_core(void) { SwitchToThread(); }

#elif defined(__APPLE__)

// From libSystem, which every program has. The C++ library's own waits are made of these.
int __ulock_wait(uint32_t operation, void *address, uint64_t value, uint32_t microseconds);
int __ulock_wake(uint32_t operation, void *address, uint64_t value);
int sched_yield(void);

enum { COMPARE_AND_WAIT = 1, WAKE_ALL = 0x100 };

static inline void sleep_while_equal(_Atomic uint32_t *word, uint32_t value) {
    __ulock_wait(COMPARE_AND_WAIT, (void *)word, value, 0);
}

static inline void wake_sleepers(_Atomic uint32_t *word) { __ulock_wake(COMPARE_AND_WAIT | WAKE_ALL, (void *)word, 0); }

static inline void yield_core(void) { sched_yield(); }

#else

// Linux, called directly. With no C library, one build runs on every distribution.
enum { FUTEX_WAIT_PRIVATE = 128, FUTEX_WAKE_PRIVATE = 129 };

#ifdef __aarch64__

enum { SYS_SCHED_YIELD = 124, SYS_FUTEX = 98 };

static inline void system_call(int64_t number, void *first, int64_t second, int64_t third) {
    register int64_t x8 __asm__("x8") = number;
    register void *x0 __asm__("x0") = first;
    register int64_t x1 __asm__("x1") = second;
    register int64_t x2 __asm__("x2") = third;
    register int64_t no_timeout __asm__("x3") = 0;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(no_timeout) : "memory");
}

#else

enum { SYS_SCHED_YIELD = 24, SYS_FUTEX = 202 };

static inline void system_call(int64_t number, void *first, int64_t second, int64_t third) {
    register int64_t no_timeout __asm__("r10") = 0;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(first), "S"(second), "d"(third), "r"(no_timeout)
                     : "rcx", "r11", "memory");
}

#endif

static inline void sleep_while_equal(_Atomic uint32_t *word, uint32_t value) {
    system_call(SYS_FUTEX, (void *)word, FUTEX_WAIT_PRIVATE, value);
}

static inline void wake_sleepers(_Atomic uint32_t *word) {
    system_call(SYS_FUTEX, (void *)word, FUTEX_WAKE_PRIVATE, INT32_MAX);
}

static inline void yield_core(void) { system_call(SYS_SCHED_YIELD, 0, 0, 0); }

#endif
