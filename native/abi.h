// All that Python sees of the kernels. ovspec/backends/kernels/abi.py reads this file, so keep to the plain C that is
// here already: enums with their values written out, and structs with one field on each line.
//
// The kernels allocate nothing and check nothing. Python owns all memory, and checks every size and index before a
// call.
#pragma once

#include <stdint.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

enum { ABI_VERSION = 9 };  // raise it with any change to this file or to a layout in memory
enum { BLOCK_SIZE = 32 };  // slots in a block of the KV cache
enum { INPUT_STEP = 16 };  // inputs that are quantised and multiplied together
enum { MAX_THREADS = 256 };
enum { MAX_TAPS = 16 };       // of a convolution
enum { MAX_TOP_K = 32 };      // of a row's logits, and of its experts
enum { MAX_TASK_ROWS = 96 };  // that share a tile. More would push each other out of the cache between two tiles

// ---- Attention ----

enum { QUERY_TILE = 6 };          // queries that share each load of a key or value
enum { QUERY_GROUP = 24 };        // queries of one task, which read a span in turn while it is in the CPU's cache
enum { SPAN_POSITIONS = 128 };    // whose weights share a scale, and whose values are added up in integers
enum { PART_POSITIONS = 512 };    // that are added up apart, so that threads can share one sequence
enum { SPAN_SCRATCH_ROWS = 50 };  // scores and weights for a group of queries, and two scales of the values
enum { SLOT_FLOATS = 3 };         // the scales that a slot has for each KV head

// ---- Weights ----

enum { HALF_BITS = 16 };     // the `bits` of a matrix of FP16 values, which has no groups
enum { SUPER_GROUP = 256 };  // the inputs that share the float above a matrix's 8-bit scales
enum { TABLE_LEVELS = 16 };
enum { SCALES_F16 = 0, SCALES_I8 = 1, SCALES_E8M0 = 2 };

// Weights in tiles of TILE outputs, each of them one sequential read. formats.h has the layout. In each group,
//
//   weight = scale * (level - zero_point) - offset
//
// The matrices of a layer's experts are alike, and follow each other.
typedef struct {
    const uint8_t *tiles;
    int64_t tile_bytes;
    int64_t inputs;
    int64_t outputs;
    int64_t bits;
    int64_t group_size;  // inputs that share a weight's scale
    int64_t block_size;  // inputs that share an activation's scale; a group is padded to whole blocks
    int64_t scale_format;
    int64_t has_zero_points;  // one for each group, in place of `zero_point`
    int64_t has_offsets;
    int64_t has_table;        // without one, a level is the code itself
    int64_t has_byte_levels;  // whether they need over six bits. Where HAS_WIDE_INPUTS, its inputs then have 16 bits
    uint8_t table[TABLE_LEVELS];
    float zero_point;
} Matrix;

typedef struct {
    const float *weight;  // null where there is no norm
    int64_t width;
    float epsilon;
} Norm;

// The columns of the workspace's `angles` that one rotary embedding has: its cosines, then its sines.
typedef struct {
    int64_t column;
    int64_t width;  // 0 where there is no rotation
} Angles;

enum {
    ACTIVATION_IDENTITY = 0,
    ACTIVATION_SILU = 1,
    ACTIVATION_GELU_TANH = 2,
    ACTIVATION_SIGMOID = 3,
    ACTIVATION_CLAMPED_SILU = 4,
};

// ---- Ops. An op that `adds` adds its result to its output, in place of storing it there ----

// Some columns of one of the workspace's buffers.
typedef struct {
    int64_t buffer;
    int64_t column;
    int64_t width;
} Place;

// One attention layer's part of every block of the KV cache.
typedef struct {
    int64_t offset;   // in bytes
    int64_t is_int8;  // its keys and values. Otherwise they are int16, but for values where HAS_BYTE_VALUES
    int64_t kv_heads;
    int64_t head_size;
    int64_t slides;  // then it is in the window blocks, of which a sequence holds only those that it can still see
} KvLayer;

// Each token's row of the table, times the scale.
typedef struct {
    Place output;
    Matrix matrix;
    float scale;
} EmbedOp;

// In place, and only in an image's rows: some columns of their given values, from `column` on.
typedef struct {
    Place output;
    int64_t column;
    int64_t adds;
} ImageOp;

// ((x * input_scales) @ matrix.T + bias) * scale. A pair's row gets its expert's matrix and bias.
typedef struct {
    Place output;
    Place x;
    Matrix matrix;
    const float *bias;          // or null
    const float *input_scales;  // or null
    float scale;
    int64_t adds;
    int64_t is_lm_head;
} LinearOp;

// RMS norm. Where the norm is narrower than the row, each such part is normalised alone.
typedef struct {
    Place output;
    Place x;
    Norm norm;
    int64_t adds;
} NormOp;

// In place.
typedef struct {
    Place output;
    int64_t head_size;
    Angles angles;
} RopeOp;

// Normalises and rotates queries and keys in place, and writes each row's keys and values to its slot.
typedef struct {
    Place queries;
    Place keys;
    Place values;
    KvLayer layer;
    Norm query_norm;
    Norm key_norm;
    Angles query_angles;
    Angles key_angles;
} CacheOp;

// Attention over the cache, which already holds this pass's rows.
typedef struct {
    Place output;
    Place queries;
    KvLayer layer;
    int64_t window;                 // the positions that a row sees, its own included
    int64_t is_causal;              // otherwise a row sees all of its trunk
    int64_t window_ends_at_anchor;  // in a lookahead. It then counts the positions before the anchor
    float scale;
    float softcap;       // 0 for none
    const float *sinks;  // a score for each query head that takes its share of the softmax, or null
} AttendOp;

// activation(gate) * up. A gate of one column serves the whole row.
typedef struct {
    Place output;
    Place gate;
    Place up;
    int64_t activation;
} GateOp;

// Chooses each row's experts by its scores. A row and one of its experts are a pair. The output gets `x` for each pair,
// sorted by expert.
typedef struct {
    Place output;
    Place x;
    Place scores;
    int64_t top_k;
    int64_t uses_sigmoid;        // in place of a softmax
    int64_t normalises;          // the chosen experts' weights
    const float *score_bias;     // which counts only in choosing them, or null
    const float *expert_scales;  // on each one's weight, or null
} RouteOp;

// The weighted sum of each row's pairs, times the scale.
typedef struct {
    Place output;
    Place x;
    int64_t top_k;
    float scale;
    int64_t adds;
} MixOp;

// Where a recurrent op's part of a `Recurrence` starts, in floats.
typedef struct {
    int64_t state;
    int64_t log;  // in each row
} StateLayer;

// activation(bias + the sum of weights * x over a row and the `taps` - 1 rows before it)
typedef struct {
    Place output;
    Place x;
    StateLayer layer;
    const float *weights;  // [tap][column], the oldest row's first
    const float *bias;     // or null
    int64_t taps;
    int64_t activation;
} ConvolveOp;

// The gated delta rule, as ovspec/graph/ops.py defines it.
typedef struct {
    Place output;
    Place queries;
    Place keys;
    Place values;
    Place decays;
    Place strengths;
    StateLayer layer;
    const float *decay_rates;
    const float *decay_biases;
    int64_t key_size;
    int64_t cycles_keys;
} DeltaOp;

// x * scale
typedef struct {
    Place output;
    Place x;
    float scale;
    int64_t adds;
} CopyOp;

// In place: cap * tanh(x / cap)
typedef struct {
    Place output;
    float cap;
} SoftcapOp;

// Moves the scored rows of these places to the front. The ops after it see no other rows.
typedef struct {
    const Place *places;
    int64_t count;
} KeepScoredOp;

// Each row's best logits, into the workspace's `top_ids` and `top_scores`.
typedef struct {
    Place logits;
} TopOp;

enum {
    OP_EMBED = 0,
    OP_LINEAR = 1,
    OP_NORM = 2,
    OP_ROPE = 3,
    OP_CACHE = 4,
    OP_ATTEND = 5,
    OP_GATE = 6,
    OP_COPY = 7,
    OP_SOFTCAP = 8,
    OP_KEEP_SCORED = 9,
    OP_TOP = 10,
    OP_ROUTE = 11,
    OP_MIX = 12,
    OP_CONVOLVE = 13,
    OP_DELTA = 14,
    OP_IMAGE = 15,
};

// Only DFlash has a context. Its rows come after the others, and only become keys and values.
// Pairs are those of the last `RouteOp`.
enum { ROWS_OWN = 0, ROWS_CONTEXT = 1, ROWS_ALL = 2, ROWS_PAIRS = 3 };

typedef struct {
    int64_t kind;
    int64_t rows;
    const void *arguments;  // the struct of that kind
} Op;

// ---- A pass ----

// One token of a pass. It attends to the slots before `trunk`, and then to its branch, which ends with its own slot.
// In a chain, a slot is a position and the branch is empty. The rows of a lookahead, which is DFlash's block, may see
// each other, and so may those of an image: their trunk ends after the last of them.
typedef struct {
    int32_t token;
    int32_t position;
    int32_t slot;
    int32_t trunk;
    int32_t table;         // where its sequence's block table starts in `indices`
    int32_t window_table;  // likewise
    int32_t branch;        // where its branch's slots start in `indices`
    int32_t anchor;        // the first position of its lookahead
    int32_t rope_lag;      // how far its row of the workspace's `angles` is before its position
    int32_t image_row;     // its row of the workspace's `image_rows`, counting from 1. 0 for text
} Row;

// What the recurrent ops keep for one sequence. The state has read its first `state_length` slots, and cannot forget
// them. Later slots may yet be dropped, so each only has a row in the log, from which the state can read it later.
//
// A pass brings the state to `settled` slots, and the log then starts there. That is either `state_length`, or at least
// `num_cached`. The rows before it must be a chain.
typedef struct {
    float *state;
    float *log;
    int64_t log_stride;
    int64_t first_row;  // of the pass
    int64_t row_count;
    int64_t num_cached;
    int64_t state_length;
    int64_t settled;
} Recurrence;

typedef struct {
    Row *rows;  // a sequence's are together. The pass overwrites them
    int64_t row_count;
    int64_t context_count;
    const int32_t *scored;  // the rows that get logits, in rising order
    int64_t scored_count;
    const int32_t *indices;
    int64_t most_branch_slots;  // how far beyond its position a row's slot can be
    int64_t top_k;
    int64_t wants_probabilities;  // as the top scores, in place of logits
    const int32_t *logit_tiles;   // if not null, the LM head gives these tiles alone, side by side. All are whole
    int64_t logit_tile_count;
    const Recurrence *recurrences;
    int64_t recurrence_count;
    int64_t pair_count;  // the pass sets these two
    int64_t group_count;
} Batch;

// One of a row's experts.
typedef struct {
    int32_t expert;
    int32_t pair;
    float weight;
} Choice;

// Up to MAX_TASK_ROWS pairs of one expert.
typedef struct {
    int32_t expert;
    int32_t first;
    int32_t count;
} Group;

// Rows of floats. Each has a spare TILE after its last column, which a load may reach into.
typedef struct {
    float *data;
    int64_t stride;
} Buffer;

typedef struct Pool Pool;

// Memory that lasts from pass to pass.
typedef struct {
    Pool *pool;
    uint8_t *const *blocks;  // of the KV cache, by number
    uint8_t *const *window_blocks;
    const Buffer *buffers;  // by number. Those that are never in use together share their memory
    Buffer angles;          // a row for each position
    Buffer image_rows;      // for each of the pass's, its angles and then its given values. Null if it has none
    Buffer quantised;
    Buffer scratch;            // a row for each thread
    int32_t *query_groups;     // room for one more than a pass has queries
    Buffer part_sums;          // QUERY_GROUP rows for each part of the context, for each of `most_split_tasks`
    int64_t most_split_tasks;  // attention with no more tasks than this is split by parts
    int32_t *top_ids;          // for each scored row, best first
    float *top_scores;
    Choice *choices;        // for each row in turn, best first
    Group *groups;          // room for one for each pair
    int32_t *expert_pairs;  // room for one for each expert
} Workspace;

typedef struct {
    int64_t abi_version;
    int64_t tile;
    int64_t has_wide_inputs;
    int64_t has_byte_values;
    int64_t pool_bytes;
} BuildInfo;

EXPORT void ovspec_describe(BuildInfo *info);

enum { RUNS_AVX2 = 1, RUNS_AVX_VNNI = 2, RUNS_AVX512_VNNI = 4, RUNS_NEON = 8 };
EXPORT int ovspec_cpu_features(void);

// A pool starts as zeroed memory. Its threads are the caller's: each but thread 0 stays in `work` until `close`.
EXPORT void ovspec_pool_open(Pool *pool, int threads);
EXPORT void ovspec_pool_work(Pool *pool, int thread);
EXPORT void ovspec_pool_close(Pool *pool);

EXPORT void ovspec_run(const Op *ops, int count, const Workspace *space, const Batch *batch);

// Copies keys and values from each pair's first slot to its second, in order. Slots count through all the blocks,
// so the layers must all slide, or none.
EXPORT void ovspec_move_slots(const KvLayer *layers, int layer_count, const Workspace *space, const int32_t *pairs,
                              int count);
