#pragma once

#include "abi.h"
#include "vector.h"

typedef void Task(const void *context, int64_t index, int thread);

// Runs tasks 0 to count - 1, and returns when all are done. No result may depend on which thread ran a task.
void parallel_for(Pool *pool, int64_t count, Task *task, const void *context);

// The same for light work on rows of `width` floats, which stays on this thread if sharing it would take longer.
void for_each_row(Pool *pool, int64_t rows, int64_t width, Task *task, const void *context);

// Gives this thread the rounding that all threads must share, and returns what `restore_float_mode` needs.
uint32_t set_float_mode(void);
void restore_float_mode(uint32_t mode);
