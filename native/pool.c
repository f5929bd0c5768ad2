// The thread pool. Each thread starts on a run of tasks of its own, and then takes what the others have left.
// So a slow core does less, and nobody waits for a thread that is asleep or has lost its core between tasks.
#include "pool.h"

#include <stdatomic.h>
#include <stdbool.h>

#include "cpu.h"
#include "machine.h"
#include "os.h"

enum { SPIN_MICROSECONDS = 20 };    // a wait within a pass. Beyond it, other programs are offered the core
enum { AWAKE_MICROSECONDS = 600 };  // Python's work between two passes. Beyond it, the thread sleeps
enum { LEAST_SHARED_FLOATS = 3000 };

typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint32_t value;
    // A count that only the sleepers change. A late waker could clear a flag just after the next sleeper had set it.
    _Atomic uint32_t sleepers;
} Signal;

typedef struct {
    _Alignas(sizeof(uint64_t)) uint32_t begin;
    uint32_t end;
} Range;

typedef struct {
    _Alignas(CACHE_LINE) _Atomic Range tasks;
} Share;

struct Pool {
    Signal jobs_started;
    Signal tasks_left;
    _Alignas(CACHE_LINE) Task *task;
    const void *context;
    int threads;
    _Atomic bool is_closed;
    Share shares[MAX_THREADS];
};

static void wait_for_change(Signal *signal, uint32_t old) {
    uint64_t started = read_microseconds();
    while (atomic_load(&signal->value) == old) {
        uint64_t waited = read_microseconds() - started;
        if (waited < SPIN_MICROSECONDS) {
            pause_briefly();
        } else if (waited < AWAKE_MICROSECONDS) {
            yield_core();
        } else {
            atomic_fetch_add(&signal->sleepers, 1);
            sleep_while_equal(&signal->value, old);
            atomic_fetch_sub(&signal->sleepers, 1);
        }
    }
}

static void notify(Signal *signal) {
    if (atomic_load(&signal->sleepers)) {
        wake_sleepers(&signal->value);
    }
}

// A task from a share, or -1. Its owner works from the front, where it has prefetched, and others from the back.
static int64_t claim(Share *share, bool is_owner) {
    Range range = atomic_load(&share->tasks);
    while (range.begin < range.end) {
        Range rest = is_owner ? (Range){range.begin + 1, range.end} : (Range){range.begin, range.end - 1};
        if (atomic_compare_exchange_weak(&share->tasks, &range, rest)) {
            return is_owner ? range.begin : rest.end;
        }
    }
    return -1;
}

static void run_tasks(Pool *pool, int thread) {
    uint32_t done = 0;
    for (int step = 0; step < pool->threads; step++) {
        Share *share = &pool->shares[(thread + step) % pool->threads];
        // The job is read only after a claim: it cannot end, or be replaced, before that task is counted.
        for (int64_t index = claim(share, step == 0); index >= 0; index = claim(share, step == 0)) {
            pool->task(pool->context, index, thread);
            done++;
        }
    }
    if (done && atomic_fetch_sub(&pool->tasks_left.value, done) == done) {
        notify(&pool->tasks_left);
    }
}

static void run_alone(int64_t count, Task *task, const void *context) {
    for (int64_t index = 0; index < count; index++) {
        task(context, index, 0);
    }
}

void parallel_for(Pool *pool, int64_t count, Task *task, const void *context) {
    int threads = pool->threads;
    if (count <= 1 || threads == 1) {
        run_alone(count, task, context);
        return;
    }
    pool->task = task;
    pool->context = context;
    atomic_store_explicit(&pool->tasks_left.value, count, memory_order_relaxed);
    for (int thread = 0; thread < threads; thread++) {
        Range range = {divide_up(count * thread, threads), divide_up(count * (thread + 1), threads)};
        atomic_store_explicit(&pool->shares[thread].tasks, range, memory_order_release);
    }
    atomic_fetch_add(&pool->jobs_started.value, 1);
    notify(&pool->jobs_started);
    run_tasks(pool, 0);
    for (uint32_t left = atomic_load(&pool->tasks_left.value); left; left = atomic_load(&pool->tasks_left.value)) {
        wait_for_change(&pool->tasks_left, left);
    }
}

void for_each_row(Pool *pool, int64_t rows, int64_t width, Task *task, const void *context) {
    if (rows * width < LEAST_SHARED_FLOATS) {
        run_alone(rows, task, context);
    } else {
        parallel_for(pool, rows, task, context);
    }
}

uint32_t set_float_mode(void) {
    uint32_t mode = read_float_mode();
    write_float_mode(FLOAT_MODE);
    return mode;
}

void restore_float_mode(uint32_t mode) { write_float_mode(mode); }

void ovspec_describe(BuildInfo *info) {
    *info = (BuildInfo){ABI_VERSION, TILE, HAS_WIDE_INPUTS, HAS_BYTE_VALUES, sizeof(Pool)};
}

void ovspec_pool_open(Pool *pool, int threads) {
    choose_prefetch();
    pool->threads = threads;
}

void ovspec_pool_work(Pool *pool, int thread) {
    uint32_t mode = set_float_mode();
    while (true) {
        uint32_t seen = atomic_load(&pool->jobs_started.value);
        if (atomic_load(&pool->is_closed)) {
            break;
        }
        run_tasks(pool, thread);
        wait_for_change(&pool->jobs_started, seen);
    }
    restore_float_mode(mode);
}

void ovspec_pool_close(Pool *pool) {
    atomic_store(&pool->is_closed, true);
    atomic_fetch_add(&pool->jobs_started.value, 1);
    notify(&pool->jobs_started);
}
