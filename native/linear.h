#pragma once

#include "activations.h"

typedef enum { STORE, ADD } Write;

// outputs = inputs times the weights, or with ADD, outputs += that. Each output is summed by one thread.
void linear(const Workspace *space, Buffer outputs, Buffer inputs, int64_t rows, Linear weights, Write write);

// One output's integer weights as floats: an embedding is stored as a matrix is, and may be the LM head's.
void read_weights(float *to, const Matrix *matrix, int64_t output);
