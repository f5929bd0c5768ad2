// What the threads need of the processor itself: a clock, a pause, and one way of rounding.
#pragma once

#include <stdint.h>

#ifdef __aarch64__

// Rounds to nearest, and takes subnormal numbers as zero.
enum { FLOAT_MODE = 1 << 24 };

static inline uint64_t read_microseconds(void) {
    const uint64_t per_second = 1000000;
    uint64_t ticks = 0;
    uint64_t frequency = 0;
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
    __asm__("mrs %0, cntfrq_el0" : "=r"(frequency));
    return ticks / (frequency / per_second);
}

static inline void pause_briefly(void) { __asm__ volatile("isb"); }  // `yield` does nothing on most cores

static inline uint32_t read_float_mode(void) {
    uint64_t mode = 0;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return (uint32_t)mode;
}

static inline void write_float_mode(uint32_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)mode) : "memory");
}

#else

// Rounds to nearest, and takes subnormal numbers as zero, since they are very slow.
enum { FLOAT_MODE = 0x9FC0 };

// Roughly, since the time-stamp counter does not tell its rate.
static inline uint64_t read_microseconds(void) {
    const uint64_t usual_ticks = 2500;
    return __builtin_ia32_rdtsc() / usual_ticks;
}

static inline void pause_briefly(void) { __builtin_ia32_pause(); }

static inline uint32_t read_float_mode(void) {
    uint32_t mode = 0;
    __asm__ volatile("stmxcsr %0" : "=m"(mode));
    return mode;
}

static inline void write_float_mode(uint32_t mode) { __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }

#endif
