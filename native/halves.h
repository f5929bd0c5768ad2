// Floats times a panel of FP16 values, TILE wide. Attention's two products and FP16 weights are all made of this.
#pragma once

#include "pass.h"

typedef struct {
    const Half *values;  // `depth` lines of TILE
    int64_t depth;
    const Half *ahead;  // as many lines, to prefetch meanwhile
} Panel;

// sums[row] = inputs[row] times the panel, for up to QUERY_TILE rows, added up in the order of the panel's lines.
// With `continues` they go on from their values, so that a sum in parts equals the whole bit for bit.
void multiply_panel(Buffer sums, Buffer inputs, int64_t rows, const Panel *panel, bool continues);
