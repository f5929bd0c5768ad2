// One step of attention: a group of queries reads one span of positions, and add it to their running sums.
#pragma once

#include "cache.h"

static const float NO_PEAK = -1e6F;  // of sums that nothing has been added to

typedef struct {
    const Row *row;
    int64_t start;  // the first position in its window
    int64_t end;    // the position after the last that it sees
    float scale;    // from an integer product, times a key's scale, to a score in base 2
    float *sums;
} Query;

// A query's running sums are a row of floats: the weighted values, a vector whose lanes add up to the total weight,
// and a vector of one whole number, the peak. The sums are in units of 2^peak, so a change of peak rounds nothing.
INLINE int64_t total_column(const KvLayer *layer) { return padded_head_size(layer); }

INLINE int64_t peak_column(const KvLayer *layer) { return total_column(layer) + LANES; }

INLINE int64_t sums_width(const KvLayer *layer) { return peak_column(layer) + LANES; }

// For whole numbers of zero or less.
INLINE Floats whole_power_of_two(Floats exponents) {
    const float least = -127.0F;  // whose bits are those of zero
    Floats biased = larger(splat(least), exponents) + ROUNDING_BIAS;
    return (Floats)(((Bits)biased << MANTISSA_BITS) + (Bits)splat(1.0F));
}

// A whole number that is not below it, and at most one above.
INLINE Floats whole_above(Floats values) {
    const float half = 0.5F;
    return ((values + half) + ROUNDING_BIAS) - ROUNDING_BIAS;
}

typedef struct {
    int64_t start;
    int64_t end;
} Positions;

// What all the spans of a task share.
typedef struct {
    const Batch *batch;
    const KvLayer *layer;
    KvHead head;
    int64_t end;       // of the slots that may be prefetched
    Positions shared;  // that all the queries see, each in the slot of its own number
    float softcap;     // in base 2, or 0
    Buffer integers;   // the queries', in pairs
    Buffer scratch;    // SPAN_SCRATCH_ROWS, each as long as a span and the slots of a branch beyond it
} Reader;

// For up to QUERY_GROUP queries of one sequence. `first` is a multiple of SPAN_POSITIONS.
void add_span(const Reader *reader, const Query *queries, int64_t count, int64_t first);
