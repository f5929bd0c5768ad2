// Both products are in integers, which add up exactly in any order. So they run over slots, wherever a tree has put a
// row's ancestors. All that is in floats goes by position, and so gives a row the bits that it would get in a chain.
#include "span.h"

#include "activations.h"

enum { SPAN_VECTORS = SPAN_POSITIONS / LANES, BYTE_SHIFT = 8 };

typedef struct {
    Floats peak;   // of a query's exponents in this span
    Floats kept;   // the factor on its earlier sums
    Floats added;  // and on this span's
} Factors;

typedef struct {
    const Reader *reader;
    const Query *queries;
    Factors *factors;  // for each of them
    int64_t first;     // the span's first position. Everything below counts from it
    int64_t begin;     // the slots that any of the queries sees, from the start of a block
    int64_t end;       // which is beyond the span if a branch is
    Buffer scores;
    Buffer weights;  // of 16 bits
    float *logs;     // the values', by slot
    float *inverses;
} Span;

// Up to QUERY_TILE of the queries. The tiles share out the prefetching, so that memory never rests.
typedef struct {
    int64_t first;
    int64_t index;
    int64_t count;  // of tiles
} QueryTile;

typedef struct {
    const uint8_t *bytes;
    int64_t pace;  // for each line that is multiplied
} Ahead;

typedef enum { KEYS, VALUES } Side;

// These are constants wherever the functions below are inlined, so that the sums stay in registers.
typedef struct {
    Side side;
    int rows;
    bool is_int8;
} Version;

typedef Ints Dots[QUERY_TILE][TILE_VECTORS];

#define FOR_EACH_DOT(row, v) \
    UNROLL for (int row = 0; row < version.rows; row++) UNROLL for (int v = 0; v < TILE_VECTORS; v++)

INLINE int line_items(Version version) { return version.side == KEYS ? KEY_LINE_ITEMS : VALUE_LINE_ITEMS; }

INLINE int item_bytes(Side side, Version version) {
    return side == KEYS ? key_bytes(version.is_int8) : value_bytes(version.is_int8);
}

INLINE int line_bytes(Version version) { return line_items(version) * item_bytes(version.side, version); }

// For each line, as many items of the other side are prefetched.
INLINE int ahead_bytes(Version version) {
    return line_items(version) * item_bytes(version.side == KEYS ? VALUES : KEYS, version);
}

// Otherwise it multiplies words.
INLINE bool multiplies_bytes(Version version) { return version.side == VALUES && HAS_BYTE_VALUES; }

// For a product of words, pairs of bytes are widened.
INLINE Ints load_items(const uint8_t *line, int vector, Version version) {
    typedef int8_t BytePairs VECTOR(PAIR * LANES);
    typedef int16_t WordPairs VECTOR(VECTOR_BYTES);
    if (version.is_int8 && !multiplies_bytes(version)) {
        return (Ints) __builtin_convertvector(((const BytePairs *)line)[vector], WordPairs);
    }
    return ((const Ints *)line)[vector];
}

INLINE Ints dot_items(Ints sums, Ints items, Ints input, Version version) {
    if (multiplies_bytes(version)) {
        return dot_bytes(sums, (Bits)input, items);
    }
    return dot_words(sums, items, input);
}

// A tile's share of what is prefetched for `count` lines, from line `first` on.
INLINE Ahead share_of(const uint8_t *items, int64_t first, int64_t count, QueryTile tile, Version version) {
    int64_t pace = (uint32_t)ahead_bytes(version) / (uint32_t)tile.count;
    return (Ahead){items + (first * ahead_bytes(version)) + (tile.index * count * pace), pace};
}

// Adds each row's inputs times as many lines.
INLINE void add_lines(Dots dots, Buffer inputs, const uint8_t *lines, int64_t count, Ahead ahead, Version version) {
    const uint64_t prefetches = divide_up(ahead_bytes(version), CACHE_LINE);
    _Pragma("clang loop unroll_count(2)") for (int64_t line = 0; line < count; line++) {
        UNROLL for (uint64_t i = 0; i < prefetches; i++) {
            prefetch_stream(ahead.bytes + (i * (ahead.pace / prefetches)));
        }
        ahead.bytes += ahead.pace;
        Ints items[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            items[v] = load_items(lines + (line * line_bytes(version)), v, version);
        }
        UNROLL for (int row = 0; row < version.rows; row++) {
            Ints input = (Ints){0} + ((const int32_t *)row_of(inputs, row))[line];
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                dots[row][v] = dot_items(dots[row][v], items[v], input, version);
            }
        }
    }
}

INLINE void score_keys(const Span *span, QueryTile tile, Version version) {
    const KvLayer layer = *span->reader->layer;
    const int64_t lines = padded_head_size(&layer) / PAIR;
    const Buffer inputs = from_row(span->reader->integers, tile.first);
    const Buffer scores = from_row(span->scores, tile.first);
    for (int64_t slot = span->begin; slot < span->end; slot += TILE) {
        Scales *head = head_at(&span->reader->head, span->first + slot);
        int64_t place = slot % BLOCK_SIZE;
        int64_t first_line = place / TILE * lines;
        Ahead ahead = share_of(values_of(head, &layer), first_line, lines, tile, version);
        Dots dots;
        FOR_EACH_DOT(row, v) { dots[row][v] = (Ints){0}; }
        add_lines(dots, inputs, keys_of(head) + (first_line * line_bytes(version)), lines, ahead, version);
        FOR_EACH_DOT(row, v) {
            Floats scales = load(head->keys + place + (v * LANES));
            store(row_of(scores, row) + slot + (v * LANES), to_floats(dots[row][v]) * scales);
        }
    }
}

static void gather_value_scales(const Span *span) {
    for (int64_t slot = span->begin; slot < span->end; slot += BLOCK_SIZE) {
        const Scales *head = head_at(&span->reader->head, span->first + slot);
        UNROLL for (int i = 0; i < BLOCK_SIZE; i += LANES) {
            store(span->logs + slot + i, load(head->value_logs + i));
            store(span->inverses + slot + i, load(head->value_inverses + i));
        }
    }
}

// The block of the next span that has this one's place, if there is one.
INLINE Scales *head_ahead(const Span *span, int64_t slot) {
    int64_t own = span->first + slot;
    return head_at(&span->reader->head, own + SPAN_POSITIONS < span->reader->end ? own + SPAN_POSITIONS : own);
}

// Where HAS_BYTE_VALUES, a weight's high byte is enough. But a text's first tokens take so much of the weight that the
// rest of their span would be lost beside them.
INLINE bool needs_low_bytes(const Span *span) { return span->first == 0; }

// The weights' bytes take the place of the scores.
INLINE Buffer high_bytes(const Span *span) { return span->scores; }

INLINE Buffer low_bytes(const Span *span) {
    return (Buffer){span->scores.data + (span->scores.stride / 2), span->scores.stride};
}

static void split_weights(const Span span, int64_t count) {
    typedef uint16_t BlockWords VECTOR(BLOCK_SIZE * sizeof(uint16_t));
    typedef uint8_t BlockBytes VECTOR(BLOCK_SIZE);
    const uint16_t rounding = needs_low_bytes(&span) ? 0 : 1 << (BYTE_SHIFT - 1);
    for (int64_t index = 0; index < count; index++) {
        const BlockWords *weights = (const BlockWords *)row_of(span.weights, index);
        BlockBytes *high = (BlockBytes *)row_of(high_bytes(&span), index);
        BlockBytes *low = (BlockBytes *)row_of(low_bytes(&span), index);
        for (int64_t block = 0; block * BLOCK_SIZE < span.end; block++) {
            high[block] = __builtin_convertvector((weights[block] + rounding) >> BYTE_SHIFT, BlockBytes);
            if (needs_low_bytes(&span)) {
                low[block] = __builtin_convertvector(weights[block], BlockBytes);
            }
        }
    }
}

// Adds the weights times the span's values, for TILE of their dimensions.
INLINE void add_values(Dots dots, const Span *span, Buffer weights, int64_t column, QueryTile tile, Version version) {
    const KvLayer layer = *span->reader->layer;
    const int64_t first_line = column / TILE * (BLOCK_SIZE / LANE_SLOTS);
    for (int64_t slot = span->begin; slot < span->end; slot += BLOCK_SIZE) {
        Scales *head = head_at(&span->reader->head, span->first + slot);
        Scales *next = head_ahead(span, slot);
        for (unsigned i = 0; !column && !tile.index && i < sizeof(Scales); i += CACHE_LINE) {
            prefetch_stream((const uint8_t *)next + i);
        }
        Ahead ahead = share_of(keys_of(next), first_line, BLOCK_SIZE / LANE_SLOTS, tile, version);
        Buffer inputs = {row_of(weights, tile.first) + (slot / LANE_SLOTS), weights.stride};
        const uint8_t *lines = values_of(head, &layer) + (first_line * line_bytes(version));
        add_lines(dots, inputs, lines, divide_up(min(span->end - slot, BLOCK_SIZE), LANE_SLOTS), ahead, version);
    }
}

INLINE void mix_values(const Span *span, QueryTile tile, Version version) {
    const int64_t width = padded_head_size(span->reader->layer);
    for (int64_t column = 0; column < width; column += TILE) {
        Dots dots;
        FOR_EACH_DOT(row, v) { dots[row][v] = (Ints){0}; }
        if (HAS_BYTE_VALUES) {
            add_values(dots, span, high_bytes(span), column, tile, version);
            FOR_EACH_DOT(row, v) { dots[row][v] *= 1 << BYTE_SHIFT; }
            if (needs_low_bytes(span)) {
                add_values(dots, span, low_bytes(span), column, tile, version);
            }
        } else {
            add_values(dots, span, span->weights, column, tile, version);
        }
        UNROLL for (int row = 0; row < version.rows; row++) {
            const Factors factors = span->factors[tile.first + row];
            float *sums = span->queries[tile.first + row].sums + column;
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                Floats kept = load(sums + (v * LANES)) * factors.kept;
                store(sums + (v * LANES), multiply_add(to_floats(dots[row][v]), factors.added, kept));
            }
        }
    }
}

// Turns a query's scores, by position, into the exponents of its weights, and finds their peak.
INLINE void find_exponents(const Span *span, int64_t index, float scale, const float *logs, int64_t vectors) {
    float *scores = row_of(span->scores, index);
    Floats peaks = splat(NO_PEAK);
    for (int64_t i = 0; i < vectors * LANES; i += LANES) {
        Floats exponents = multiply_add(load(scores + i), splat(scale), load(logs + i));
        store(scores + i, exponents);
        peaks = larger(exponents, peaks);
    }
    span->factors[index].peak = largest_lane(peaks);
}

// From those to its weights, and brings its total and its peak up to date.
INLINE void weigh(const Span *span, int64_t index, const float *inverses, int64_t vectors) {
    const KvLayer *layer = span->reader->layer;
    const float *exponents = row_of(span->scores, index);
    const Floats peak = span->factors[index].peak;
    float *totals = span->queries[index].sums + total_column(layer);
    float *old_peak = span->queries[index].sums + peak_column(layer);
    LaneWords *weights = (LaneWords *)row_of(span->weights, index);
    Floats total = {0};
    for (int64_t v = 0; v < vectors; v++) {
        Floats weight = rough_power_of_two(load(exponents + (v * LANES)) - peak, LARGEST_WEIGHT);
        weights[v] = __builtin_convertvector((Ints)(weight + ROUNDING_BIAS), LaneWords);
        total = multiply_add(weight, load(inverses + (v * LANES)), total);
    }

    Floats new_peak = larger(whole_above(peak), load(old_peak));
    Floats kept = whole_power_of_two(load(old_peak) - new_peak);
    Floats added = rough_power_of_two(peak - new_peak, 1.0F);
    store(totals, multiply_add(total, added, load(totals) * kept));
    store(old_peak, new_peak);
    span->factors[index].kept = kept;
    span->factors[index].added = added;
}

// The softcap needs the scores scaled. Returns the scale that is then left to apply.
INLINE float cap_scores(const Span *span, int64_t index, int64_t count) {
    float scale = span->queries[index].scale;
    if (span->reader->softcap == 0) {
        return scale;
    }
    float *scores = row_of(span->scores, index);
    scale_floats(scores, scores, count, scale, false);
    apply_softcap(scores, count, span->reader->softcap);
    return 1.0F;
}

// Of the slots beyond a query's first `vectors`, which it does not see or has yet to place.
static void clear_weights(const Span *span, int64_t index, int64_t vectors) {
    LaneWords *weights = (LaneWords *)row_of(span->weights, index);
    _Pragma("clang loop unroll(disable)") for (int64_t v = vectors; v * LANES < span->end; v++) {
        weights[v] = (LaneWords){0};
    }
}

// For a query that sees only a part of the span, or some of it in a tree's branch.
static void weigh_partly(const Span *span, int64_t index) {
    const Query *query = &span->queries[index];
    const Batch *batch = span->reader->batch;
    int64_t start = max(query->start - span->first, 0);
    int64_t end = min(query->end - span->first, SPAN_POSITIONS);
    int64_t branch = max(query->row->trunk - span->first, start);
    int64_t vectors = start < end ? divide_up(end, LANES) : 0;
    float *scores = row_of(span->scores, index);
    float logs[SPAN_POSITIONS];
    float inverses[SPAN_POSITIONS];

    for (int64_t at = branch; at < end; at++) {
        scores[at] = scores[slot_at(batch, query->row, span->first + at) - span->first];
    }
    float scale = cap_scores(span, index, vectors * LANES);
    for (int64_t at = 0; at < vectors * LANES; at += LANES) {
        Ints positions = lane_numbers() + (int32_t)at;
        Ints is_seen = (positions >= (int32_t)start) & (positions < (int32_t)end);
        store(scores + at, blend(is_seen, load(scores + at), splat(0.0F)));
        store(logs + at, blend(is_seen, load(span->logs + at), splat(-__builtin_inff())));
        store(inverses + at, blend(is_seen, load(span->inverses + at), splat(0.0F)));
    }
    for (int64_t at = branch; at < end; at++) {
        int64_t slot = slot_at(batch, query->row, span->first + at) - span->first;
        logs[at] = span->logs[slot];
        inverses[at] = span->inverses[slot];
    }
    find_exponents(span, index, scale, logs, vectors);
    weigh(span, index, inverses, vectors);

    // A slot is never before its position, so the last one moves first.
    clear_weights(span, index, vectors);
    int16_t *weights = (int16_t *)row_of(span->weights, index);
    for (int64_t at = end - 1; at >= branch; at--) {
        int16_t weight = weights[at];
        weights[at] = 0;
        weights[slot_at(batch, query->row, span->first + at) - span->first] = weight;
    }
}

// For queries that all see the whole span. The peaks come first, so that no weight has to wait for its own.
static void weigh_whole(const Span span, int64_t count) {
    for (int64_t index = 0; index < count; index++) {
        find_exponents(&span, index, cap_scores(&span, index, SPAN_POSITIONS), span.logs, SPAN_VECTORS);
    }
    for (int64_t index = 0; index < count; index++) {
        weigh(&span, index, span.inverses, SPAN_VECTORS);
    }
}

INLINE void multiply_as(const Span *span, QueryTile tile, Version version) {
    if (version.side == KEYS) {
        score_keys(span, tile, version);
    } else {
        mix_values(span, tile, version);
    }
}

// In even tiles, which find the keys or values in the first-level cache.
INLINE void multiply_all(const Span *span, int64_t count, const Side side) {
    QueryTile tile = {0, 0, divide_up(count, QUERY_TILE)};
    for (; tile.index < tile.count; tile.index++) {
        int64_t size = divide_up(count - tile.first, tile.count - tile.index);
        // Unrolled, this makes the versions for each row count.
        UNROLL for (int rows = 1; rows <= QUERY_TILE; rows++) {
            if (rows == size && span->reader->layer->is_int8) {
                multiply_as(span, tile, (Version){side, rows, true});
            } else if (rows == size) {
                multiply_as(span, tile, (Version){side, rows, false});
            }
        }
        tile.first += size;
    }
}

// Narrows the span to the slots that any of the queries sees, or widens it to their branches.
static void find_slots(Span *span, int64_t count) {
    const int64_t first = span->first;
    span->begin = SPAN_POSITIONS;
    span->end = 0;
    for (const Query *query = span->queries; query < span->queries + count; query++) {
        int64_t start = max(query->start, first);
        int64_t end = min(query->end, first + SPAN_POSITIONS);
        if (start < end) {
            span->begin = min(span->begin, (start - first) / BLOCK_SIZE * BLOCK_SIZE);
            span->end = max(span->end, slot_at(span->reader->batch, query->row, end - 1) + 1 - first);
        }
    }
}

void add_span(const Reader *reader, const Query *queries, int64_t count, int64_t first) {
    _Alignas(CACHE_LINE) Factors factors[QUERY_GROUP];
    Span span = {.reader = reader, .queries = queries, .factors = factors, .first = first, .end = SPAN_POSITIONS};
    span.scores = reader->scratch;
    span.weights = from_row(reader->scratch, QUERY_GROUP);
    span.logs = row_of(span.weights, QUERY_GROUP);
    span.inverses = row_of(span.weights, QUERY_GROUP + 1);
    bool is_shared = reader->shared.start <= first && first + SPAN_POSITIONS <= reader->shared.end;
    if (!is_shared) {
        find_slots(&span, count);
    }
    if (!span.end) {
        return;
    }

    multiply_all(&span, count, KEYS);
    gather_value_scales(&span);
    if (is_shared) {
        weigh_whole(span, count);
    } else {
        for (int64_t index = 0; index < count; index++) {
            weigh_partly(&span, index);
        }
    }
    if (HAS_BYTE_VALUES) {
        split_weights(span, count);
    }
    multiply_all(&span, count, VALUES);
}
