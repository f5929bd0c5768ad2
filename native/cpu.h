#pragma once

#include <stdbool.h>

// Whether the first-level cache can await enough lines to keep memory busy. `choose_prefetch` finds that out.
extern bool has_deep_first_level;

void choose_prefetch(void);
