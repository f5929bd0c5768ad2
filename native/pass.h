// What an op gets to work with.
#pragma once

#include <stdbool.h>

#include "abi.h"
#include "vector.h"

// The part of a pass that one op covers. Its rows count from 0, in `rows` and in `buffer_of`.
typedef struct {
    const Workspace *space;
    const Batch *batch;
    const Row *rows;
    int64_t first_row;  // of the batch
    int64_t row_count;
    bool has_pairs;  // as its rows, which are then not in `rows`
} Pass;

// The context of an op's tasks.
typedef struct {
    const Pass *pass;
    const void *op;
} Job;

INLINE float *row_of(Buffer buffer, int64_t row) { return buffer.data + (row * buffer.stride); }

INLINE Buffer from_row(Buffer buffer, int64_t row) { return (Buffer){row_of(buffer, row), buffer.stride}; }

INLINE Buffer buffer_of(const Pass *pass, Place place) {
    Buffer whole = pass->space->buffers[place.buffer];
    return (Buffer){row_of(whole, pass->first_row) + place.column, whole.stride};
}

INLINE float *values_at(const Pass *pass, Place place, int64_t row) { return row_of(buffer_of(pass, place), row); }

// The slot of the row's ancestor at that position, or its own.
INLINE int64_t slot_at(const Batch *batch, const Row *row, int64_t position) {
    return position < row->trunk ? position : batch->indices[row->branch + position - row->trunk];
}

// Null for a row of text.
INLINE const float *image_row_of(const Pass *pass, int64_t row) {
    int64_t number = pass->rows[row].image_row;
    return number ? row_of(pass->space->image_rows, number - 1) : 0;
}

INLINE const float *angles_at(const Pass *pass, Angles angles, int64_t row) {
    const float *given = image_row_of(pass, row);
    int64_t position = pass->rows[row].position - pass->rows[row].rope_lag;
    return (given ? given : row_of(pass->space->angles, position)) + angles.column;
}
