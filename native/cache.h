// The paged KV cache. A block holds, for each layer and KV head in turn, its keys and then its values, in FP16.
// Both are laid out as the panels of halves.h:
//
//   keys     [BLOCK_SIZE / TILE][head size][TILE slots]
//   values   [padded head size / TILE][BLOCK_SIZE][TILE dimensions]
#pragma once

#include "pass.h"

// Whole tiles, so that a size such as 80 needs no code of its own.
INLINE int64_t padded_head_size(const KvLayer *layer) { return round_up(layer->head_size, TILE); }

// Where a layer's KV head starts in every block.
INLINE int64_t head_offset(const KvLayer *layer, int64_t kv_head) {
    return layer->offset + (kv_head * BLOCK_SIZE * (layer->head_size + padded_head_size(layer)));
}

// One KV head of one layer, as a pass finds it.
typedef struct {
    Half *const *blocks;
    const int32_t *indices;
    int64_t keys;  // where they start in every block
    int64_t values;
    bool slides;
} KvHead;

INLINE Half *const *blocks_of(const Workspace *space, const KvLayer *layer) {
    return layer->slides ? space->window_blocks : space->blocks;
}

INLINE KvHead kv_head_of(const Pass *pass, const KvLayer *layer, int64_t kv_head) {
    int64_t keys = head_offset(layer, kv_head);
    int64_t values = keys + (BLOCK_SIZE * layer->head_size);
    return (KvHead){blocks_of(pass->space, layer), pass->batch->indices, keys, values, layer->slides != 0};
}

// The block that holds a slot of a row's sequence.
INLINE Half *block_of(const KvHead *head, const Row *row, int64_t slot) {
    int32_t table = head->slides ? row->window_table : row->table;
    return head->blocks[head->indices[table + (slot / BLOCK_SIZE)]];
}

INLINE Half *keys_of(const KvHead *head, const Row *row, int64_t slot) {
    return block_of(head, row, slot) + head->keys;
}

INLINE Half *values_of(const KvHead *head, const Row *row, int64_t slot) {
    return block_of(head, row, slot) + head->values;
}

void update_cache(const Pass *pass, const CacheOp *op);
