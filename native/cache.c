#include "cache.h"

#include "activations.h"
#include "pool.h"

static void position_head(float *head, const Norm *norm, const float *angles, int64_t rotary_size) {
    if (norm->weight) {
        rms_norm(head, head, norm, false);
    }
    if (rotary_size) {
        rotate(head, angles, rotary_size);
    }
}

static const float SMALLEST_PEAK = 1e-9F;  // so that a vector of zeros has a scale

// Never below the true one, and NaN for NaN. A float's bits are its logarithm, but for a small bend.
static float rough_log2(float value) {
    const float most_bend = 0.087F;
    int32_t above_one = (FloatBits){.value = value}.bits - (FloatBits){.value = 1.0F}.bits;
    return ((float)above_one / (1 << MANTISSA_BITS)) + most_bend + (value * 0.0F);
}

static void round_head(int16_t *to, const float *from, float factor, const KvLayer *layer) {
    for (int64_t i = 0; i < padded_head_size(layer); i += LANES) {
        Ints rounded = round_to_ints(load_padded(from, i, layer->head_size, 0.0F) * factor);
        *(LaneWords *)(to + i) = __builtin_convertvector(rounded, LaneWords);
    }
}

float round_by_length(int16_t *to, const float *from, const KvLayer *layer) {
    Floats squares = {0};
    for (int64_t i = 0; i < layer->head_size; i += LANES) {
        Floats values = load_padded(from, i, layer->head_size, 0.0F);
        squares = multiply_add(values, values, squares);
    }
    float scale = (__builtin_sqrtf(sum_lanes(squares)) + SMALLEST_PEAK) / (INT16_MAX - 1);
    round_head(to, from, 1.0F / scale, layer);
    return scale;
}

// Among one head's keys in a block.
INLINE int64_t key_index(const KvLayer *layer, int64_t place, int64_t dimension) {
    int64_t line = (place / TILE * padded_head_size(layer) / PAIR) + (dimension / PAIR);
    return (line * KEY_LINE_ITEMS) + (place % TILE * PAIR) + (dimension % PAIR);
}

// Among its values.
INLINE int64_t value_index(int64_t place, int64_t dimension) {
    int64_t line = (dimension / TILE * BLOCK_SIZE / LANE_SLOTS) + (place / LANE_SLOTS);
    return (line * VALUE_LINE_ITEMS) + (dimension % TILE * LANE_SLOTS) + (place % LANE_SLOTS);
}

INLINE void store_item(uint8_t *items, int64_t index, int16_t item, const int bytes) {
    if (bytes == 1) {
        ((int8_t *)items)[index] = (int8_t)item;
    } else {
        ((int16_t *)items)[index] = item;
    }
}

// Puts a slot's integers where they belong. Its neighbours in a lane may be another thread's, so each is stored alone.
INLINE void scatter_as(Scales *head, const KvLayer *layer, int64_t place, const int16_t *restrict key,
                       const int16_t *restrict value, const bool is_int8) {
    uint8_t *keys = keys_of(head);
    uint8_t *values = values_of(head, layer);
    for (int64_t start = 0; start < padded_head_size(layer); start += TILE) {
        int64_t first_key = key_index(layer, place, start);
        int64_t first_value = value_index(place, start);
        UNROLL for (int i = 0; i < TILE; i++) {
            store_item(keys, first_key + (i / PAIR * KEY_LINE_ITEMS) + (i % PAIR), key[start + i], key_bytes(is_int8));
        }
        UNROLL for (int i = 0; i < TILE; i++) {
            store_item(values, first_value + (i * LANE_SLOTS), value[start + i], value_bytes(is_int8));
        }
    }
}

static void store_slot(Scales *head, const KvLayer *layer, int64_t place, const float *key, const float *value,
                       int16_t *scratch) {
    int16_t *key_integers = scratch;
    int16_t *value_integers = scratch + padded_head_size(layer);
    if (layer->is_int8) {
        head->keys[place] = find_peak(key, layer->head_size, SMALLEST_PEAK) / INT8_MAX;
        round_head(key_integers, key, 1.0F / head->keys[place], layer);
    } else {
        head->keys[place] = round_by_length(key_integers, key, layer);
    }

    int largest = value_bytes(layer->is_int8) == 1 ? INT8_MAX : LARGEST_VALUE;
    float log = rough_log2(find_peak(value, layer->head_size, SMALLEST_PEAK) / (float)largest);
    head->value_logs[place] = log;
    head->value_inverses[place] = rough_power_of_two(splat(-log), 1.0F)[0];
    round_head(value_integers, value, head->value_inverses[place], layer);

    KvLayer sizes = *layer;  // a copy, which the stores cannot be feared to change
    if (sizes.is_int8) {
        scatter_as(head, &sizes, place, key_integers, value_integers, true);
    } else {
        scatter_as(head, &sizes, place, key_integers, value_integers, false);
    }
}

// One KV head's part of a row.
typedef struct {
    float *queries;
    int64_t query_width;
    float *key;
    const float *value;
} HeadRow;

INLINE HeadRow head_row(const Pass *pass, const CacheOp *op, int64_t kv_head, int64_t index) {
    int64_t query_width = op->queries.width / op->layer.kv_heads;
    int64_t column = kv_head * op->layer.head_size;
    return (HeadRow){
        .queries = values_at(pass, op->queries, index) + (kv_head * query_width),
        .query_width = query_width,
        .key = values_at(pass, op->keys, index) + column,
        .value = values_at(pass, op->values, index) + column,
    };
}

static void update_row(const Pass *pass, const CacheOp *op, int64_t kv_head, int64_t index, int16_t *scratch) {
    HeadRow own = head_row(pass, op, kv_head, index);
    const float *query_angles = angles_at(pass, op->query_angles, index);
    for (int64_t start = 0; start < own.query_width; start += op->layer.head_size) {
        position_head(own.queries + start, &op->query_norm, query_angles, op->query_angles.width);
    }
    position_head(own.key, &op->key_norm, angles_at(pass, op->key_angles, index), op->key_angles.width);

    const Row *row = &pass->rows[index];
    KvHead head = kv_head_of(pass, &op->layer, kv_head, row);
    store_slot(head_at(&head, row->slot), &op->layer, row->slot % BLOCK_SIZE, own.key, own.value, scratch);
}

static void prefetch_row(const Pass *pass, const CacheOp *op, int64_t kv_head, int64_t index) {
    HeadRow own = head_row(pass, op, kv_head, index);
    prefetch_floats(own.queries, own.query_width);
    prefetch_floats(own.key, op->layer.head_size);
    prefetch_floats(own.value, op->layer.head_size);
}

// One KV head, for as many rows as a block has slots. Those share the block's cache lines, so threads seldom do.
static void update_task(const void *context, int64_t task, int thread) {
    const int64_t rows_ahead = 4;  // that are prefetched
    const Job *job = context;
    const Pass *pass = job->pass;
    const CacheOp *op = job->op;
    int64_t runs = divide_up(pass->row_count, BLOCK_SIZE);
    int64_t kv_head = task / runs;
    int64_t first = task % runs * BLOCK_SIZE;
    int64_t end = min(first + BLOCK_SIZE, pass->row_count);
    int64_t ahead = first;
    for (int64_t index = first; index < end; index++) {
        for (; ahead < min(index + 1 + rows_ahead, end); ahead++) {
            prefetch_row(pass, op, kv_head, ahead);
        }
        update_row(pass, op, kv_head, index, (int16_t *)row_of(pass->space->scratch, thread));
    }
}

void update_cache(const Pass *pass, const CacheOp *op) {
    Job job = {pass, op};
    parallel_for(pass->space->pool, op->layer.kv_heads * divide_up(pass->row_count, BLOCK_SIZE), update_task, &job);
}

typedef struct {
    const KvLayer *layers;
    const Workspace *space;
    const int32_t *pairs;
    int64_t count;
} Moving;

INLINE void copy_bytes(uint8_t *restrict to, const uint8_t *restrict from, const int64_t count) {
    UNROLL for (int64_t i = 0; i < count; i++) { to[i] = from[i]; }
}

INLINE void move_items(const KvLayer *layer, Scales *to, int64_t to_place, Scales *from, int64_t from_place,
                       const bool is_int8) {
    int64_t bytes = key_bytes(is_int8);
    uint8_t *to_key = keys_of(to) + (key_index(layer, to_place, 0) * bytes);
    const uint8_t *from_key = keys_of(from) + (key_index(layer, from_place, 0) * bytes);
    for (int64_t line = 0; line < padded_head_size(layer) / PAIR; line++) {
        int64_t offset = line * KEY_LINE_ITEMS * bytes;
        copy_bytes(to_key + offset, from_key + offset, PAIR * bytes);
    }

    bytes = value_bytes(is_int8);
    for (int64_t start = 0; start < padded_head_size(layer); start += TILE) {
        uint8_t *to_value = values_of(to, layer) + (value_index(to_place, start) * bytes);
        const uint8_t *from_value = values_of(from, layer) + (value_index(from_place, start) * bytes);
        UNROLL for (int i = 0; i < TILE; i++) {
            copy_bytes(to_value + (i * LANE_SLOTS * bytes), from_value + (i * LANE_SLOTS * bytes), bytes);
        }
    }
}

static void move_place(KvLayer layer, Scales *to, int64_t to_place, Scales *from, int64_t from_place) {
    to->keys[to_place] = from->keys[from_place];
    to->value_logs[to_place] = from->value_logs[from_place];
    to->value_inverses[to_place] = from->value_inverses[from_place];
    if (layer.is_int8) {
        move_items(&layer, to, to_place, from, from_place, true);
    } else {
        move_items(&layer, to, to_place, from, from_place, false);
    }
}

static void move_task(const void *context, int64_t index, int thread) {
    (void)thread;
    const Moving *work = context;
    const KvLayer *layer = &work->layers[index];
    uint8_t *const *blocks = blocks_of(work->space, layer);
    for (int64_t kv_head = 0; kv_head < layer->kv_heads; kv_head++) {
        int64_t offset = head_offset(layer, kv_head);
        for (const int32_t *pair = work->pairs; pair < work->pairs + (2 * work->count); pair += 2) {
            Scales *from = (Scales *)(blocks[pair[0] / BLOCK_SIZE] + offset);
            Scales *to = (Scales *)(blocks[pair[1] / BLOCK_SIZE] + offset);
            move_place(*layer, to, pair[1] % BLOCK_SIZE, from, pair[0] % BLOCK_SIZE);
        }
    }
}

void ovspec_move_slots(const KvLayer *layers, int layer_count, const Workspace *space, const int32_t *pairs,
                       int count) {
    Moving work = {layers, space, pairs, count};
    parallel_for(space->pool, layer_count, move_task, &work);
}
