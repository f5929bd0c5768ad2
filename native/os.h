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

#else

// Linux's numbers on x86-64. With no C library, one build runs on every distribution.
enum { SYS_SCHED_YIELD = 24, SYS_FUTEX = 202, FUTEX_WAIT_PRIVATE = 128, FUTEX_WAKE_PRIVATE = 129 };

static inline void system_call(int64_t number, void *first, int64_t second, int64_t third) {
    register int64_t no_timeout __asm__("r10") = 0;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(first), "S"(second), "d"(third), "r"(no_timeout)
                     : "rcx", "r11", "memory");
}

static inline void sleep_while_equal(_Atomic uint32_t *word, uint32_t value) {
    system_call(SYS_FUTEX, (void *)word, FUTEX_WAIT_PRIVATE, value);
}

static inline void wake_sleepers(_Atomic uint32_t *word) {
    system_call(SYS_FUTEX, (void *)word, FUTEX_WAKE_PRIVATE, INT32_MAX);
}

static inline void yield_core(void) { system_call(SYS_SCHED_YIELD, 0, 0, 0); }

#endif
