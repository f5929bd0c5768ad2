// The paged KV cache. A block holds, for each layer and KV head in turn, its keys and then its values, in FP16.
// Both are laid out as the panels of halves.h:
//
//   keys     [BLOCK_SIZE / TILE][head size][TILE slots]
//   values   [padded head size / TILE][BLOCK_SIZE][TILE dimensions]
#pragma once

#include "activations.h"

// One layer of one pass.
typedef struct {
    const Model *model;
    const Workspace *space;
    const Batch *batch;
    int64_t layer;
} Stage;

// The rows that get keys and values.
INLINE int64_t cached_rows(const Batch *batch) { return batch->row_count + batch->context_count; }

// Whole tiles, so that a size such as 80 needs no code of its own.
INLINE int64_t padded_head_size(const Model *model) { return round_up(model->head_size, TILE); }

// Where a layer's KV head starts in every block.
INLINE int64_t head_offset(const Model *model, int64_t layer, int64_t kv_head) {
    return ((layer * model->kv_heads) + kv_head) * BLOCK_SIZE * (model->head_size + padded_head_size(model));
}

// The keys of the block that holds a slot of a row's sequence.
INLINE Half *keys_of(const Stage *stage, const Row *row, int64_t kv_head, int64_t slot) {
    Half *block = stage->space->blocks[stage->batch->indices[row->table + (slot / BLOCK_SIZE)]];
    return block + head_offset(stage->model, stage->layer, kv_head);
}

INLINE Half *values_of(const Stage *stage, const Row *row, int64_t kv_head, int64_t slot) {
    return keys_of(stage, row, kv_head, slot) + (BLOCK_SIZE * stage->model->head_size);
}

// Normalises and rotates each row's queries and keys, and writes its keys and values to its slot.
void update_cache(const Stage *stage);
