#pragma once

#include "cache.h"

// From the queries in `qkv` to `attended`, over the cache, which already holds this pass's rows.
void attend(const Stage *stage);
