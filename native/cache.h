// The paged KV cache. A block holds, for each layer and KV head in turn, its slots' scales, its keys and its values.
// Those are integers of 16 or 8 bits, in lines that hold side by side what a lane multiplies at once:
//
//   keys     [BLOCK_SIZE / TILE][padded head size / 2][TILE slots][2 dimensions]
//   values   [padded head size / TILE][BLOCK_SIZE / LANE_SLOTS][TILE dimensions][LANE_SLOTS slots]
//
// A slot's scales depend on that slot alone, so drafts that come and go change no other.
#pragma once

#include "pass.h"

enum { PAIR = 2, KEY_LINE_ITEMS = PAIR * TILE };
enum { LANE_SLOTS = HAS_BYTE_VALUES ? 4 : 2, VALUE_LINE_ITEMS = LANE_SLOTS * TILE };
// A value that is not a byte, and a weight. A span of their products fits in 31 bits. 0xFF00 leaves room to round a
// weight up to its high byte.
enum { LARGEST_VALUE = 2047, LARGEST_WEIGHT = HAS_BYTE_VALUES ? 0xFF00 : 8191 };

typedef struct {
    float keys[BLOCK_SIZE];            // key = scale * integers
    float value_logs[BLOCK_SIZE];      // value = 2^log * integers. Attention adds the log to the slot's score
    float value_inverses[BLOCK_SIZE];  // 2^-log, which takes it out of the softmax's total again
} Scales;
_Static_assert(sizeof(Scales) == sizeof(float) * SLOT_FLOATS * BLOCK_SIZE, "Python sizes the blocks by SLOT_FLOATS");

// Whole tiles, so that a size such as 80 needs no code of its own.
INLINE int64_t padded_head_size(const KvLayer *layer) { return round_up(layer->head_size, TILE); }

INLINE int key_bytes(bool is_int8) { return is_int8 ? 1 : 2; }

INLINE int value_bytes(bool is_int8) { return is_int8 || HAS_BYTE_VALUES ? 1 : 2; }

// One head's keys in a block have so many integers, and so have its values.
INLINE int64_t head_items(const KvLayer *layer) { return BLOCK_SIZE * padded_head_size(layer); }

// Where a layer's KV head starts in every block.
INLINE int64_t head_offset(const KvLayer *layer, int64_t kv_head) {
    int64_t integer_bytes = head_items(layer) * (key_bytes(layer->is_int8) + value_bytes(layer->is_int8));
    return layer->offset + (kv_head * ((int64_t)sizeof(Scales) + integer_bytes));
}

INLINE uint8_t *keys_of(Scales *head) { return (uint8_t *)(head + 1); }

INLINE uint8_t *values_of(Scales *head, const KvLayer *layer) {
    return keys_of(head) + (head_items(layer) * key_bytes(layer->is_int8));
}

INLINE uint8_t *const *blocks_of(const Workspace *space, const KvLayer *layer) {
    return layer->slides ? space->window_blocks : space->blocks;
}

// One KV head of one layer, in the blocks of one sequence.
typedef struct {
    uint8_t *const *blocks;
    const int32_t *table;
    int64_t offset;
} KvHead;

INLINE KvHead kv_head_of(const Pass *pass, const KvLayer *layer, int64_t kv_head, const Row *row) {
    const int32_t *table = pass->batch->indices + (layer->slides ? row->window_table : row->table);
    return (KvHead){blocks_of(pass->space, layer), table, head_offset(layer, kv_head)};
}

// Its part of the block that holds this slot.
INLINE Scales *head_at(const KvHead *head, int64_t slot) {
    return (Scales *)(head->blocks[head->table[(uint64_t)slot / BLOCK_SIZE]] + head->offset);
}

// Rounds a query or a key to 16 bits, padding included, and returns its scale. The integers' length, and not only the
// largest of them, is within 16 bits. So no product of two such vectors overflows.
float round_by_length(int16_t *to, const float *from, const KvLayer *layer);

void update_cache(const Pass *pass, const CacheOp *op);
