// An OpenCL layer that makes Intel's runtime for CPUs act as OpenVINO's GPU plugin expects of a GPU's driver.
// The few names that it needs from OpenCL's headers are spelt out, so that it builds without them.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CL_SUCCESS = 0, CL_INVALID_VALUE = -30 };
enum { CL_DEVICE_TYPE = 0x1000, CL_DEVICE_TYPE_CPU = 1 << 1, CL_DEVICE_TYPE_GPU = 1 << 2 };
enum { CL_LAYER_API_VERSION = 0x4240, CL_LAYER_API_VERSION_100 = 100 };
enum { CL_DEVICE_IP_VERSION_INTEL = 0x4250 };
// The plugin drops a device whose version is no GPU's. This one has no matrix engines, whose code a CPU cannot run.
enum { TIGER_LAKE = 12 << 22 };

// The plugin squares negative numbers with `native_powr`, for which OpenCL defines no result. On the CPU it is NaN.
static const char PRELUDE[] = "#define native_powr pow\n";
// Unrolling changes no result, and makes the attention kernels take six times as long to compile.
static const char UNROLL[] = "((opencl_unroll_hint))";
static const char NO_UNROLL[] = "((opencl_unroll_hint(1)))";

// The start of `cl_icd_dispatch`. The loader passes the calls that a layer leaves out straight on.
typedef struct {
    void *platform_calls[2];
    int32_t (*get_device_ids)(void *platform, uint64_t type, uint32_t room, void **devices, uint32_t *count);
    int32_t (*get_device_info)(void *device, uint32_t name, size_t room, void *value, size_t *size);
    void *context_and_memory_calls[22];
    void *(*create_program)(void *context, uint32_t count, const char **parts, const size_t *sizes, int32_t *status);
    void *program_calls[2];
    int32_t (*release_program)(void *program);
    void *kernel_and_event_calls[17];
    int32_t (*finish)(void *queue);
    void *read_buffer;
    int32_t (*write_buffer)(void *queue, void *buffer, uint32_t is_blocking, size_t offset, size_t size,
                            const void *data, uint32_t num_waits, const void *waits, void *event);
} Dispatch;

static const Dispatch *runtime;

static int32_t get_device_ids(void *platform, uint64_t type, uint32_t room, void **devices, uint32_t *count) {
    uint64_t real_type = type == CL_DEVICE_TYPE_GPU ? CL_DEVICE_TYPE_CPU : type;
    return runtime->get_device_ids(platform, real_type, room, devices, count);
}

static int32_t get_device_info(void *device, uint32_t name, size_t room, void *value, size_t *size) {
    int32_t status = runtime->get_device_info(device, name, room, value, size);
    if (status == CL_SUCCESS && value && name == CL_DEVICE_TYPE) {
        *(uint64_t *)value = CL_DEVICE_TYPE_GPU;
    }
    if (status == CL_SUCCESS && value && name == CL_DEVICE_IP_VERSION_INTEL) {
        *(uint32_t *)value = TIGER_LAKE;
    }
    return status;
}

static void write_without_unrolling(FILE *out, const char *text, const char *end) {
    while (text < end) {
        if ((size_t)(end - text) >= strlen(UNROLL) && memcmp(text, UNROLL, strlen(UNROLL)) == 0) {
            fputs(NO_UNROLL, out);
            text += strlen(UNROLL);
        } else {
            fputc(*text++, out);
        }
    }
}

static void *create_program(void *context, uint32_t count, const char **parts, const size_t *sizes, int32_t *status) {
    char *source = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&source, &size);
    fputs(PRELUDE, out);
    for (uint32_t i = 0; i < count; i++) {
        write_without_unrolling(out, parts[i], parts[i] + (sizes && sizes[i] ? sizes[i] : strlen(parts[i])));
    }
    fclose(out);
    void *program = runtime->create_program(context, 1, (const char **)&source, &size, status);
    free(source);
    return program;
}

// The plugin releases a program, and later retains it again through its kernels. The CPU's runtime refuses that.
static int32_t keep_program(void *program) {
    (void)program;
    return CL_SUCCESS;
}

// The plugin takes a blocking write to be complete. The CPU's runtime returns once it has taken a copy of the data.
static int32_t write_buffer(void *queue, void *buffer, uint32_t is_blocking, size_t offset, size_t size,
                            const void *data, uint32_t num_waits, const void *waits, void *event) {
    int32_t status = runtime->write_buffer(queue, buffer, is_blocking, offset, size, data, num_waits, waits, event);
    return status == CL_SUCCESS && is_blocking ? runtime->finish(queue) : status;
}

int32_t clGetLayerInfo(uint32_t name, size_t room, void *value, size_t *size) {
    if (name != CL_LAYER_API_VERSION || (value && room < sizeof(uint32_t))) {
        return CL_INVALID_VALUE;
    }
    if (value) {
        *(uint32_t *)value = CL_LAYER_API_VERSION_100;
    }
    if (size) {
        *size = sizeof(uint32_t);
    }
    return CL_SUCCESS;
}

int32_t clInitLayerWithProperties(uint32_t entries, const Dispatch *next, uint32_t *own_entries, const Dispatch **own,
                                  const void *properties) {
    static const Dispatch layer = {
        .get_device_ids = get_device_ids,
        .get_device_info = get_device_info,
        .create_program = create_program,
        .release_program = keep_program,
        .write_buffer = write_buffer,
    };
    (void)entries;
    (void)properties;
    runtime = next;
    *own_entries = sizeof(Dispatch) / sizeof(void *);
    *own = &layer;
    return CL_SUCCESS;
}

int32_t clDeinitLayer(void) { return CL_SUCCESS; }
