// Which instruction sets this CPU and its operating system can run, which Python asks the portable build, and how
// it is best to prefetch.
#include "cpu.h"

#include "abi.h"

bool has_deep_first_level;

#ifdef __aarch64__

#if defined(__APPLE__)

static bool has_dot_product(void) { return true; }  // from the M1 on

#elif defined(_WIN32)

__declspec(dllimport) int IsProcessorFeaturePresent(uint32_t feature);

static bool has_dot_product(void) {
    const uint32_t dot_product_feature = 43;
    return IsProcessorFeaturePresent(dot_product_feature);
}

#else

// Linux lets a program read this register, and answers with what all the cores have.
static bool has_dot_product(void) {
    const int dot_product_bit = 44;
    uint64_t features = 0;
    __asm__("mrs %0, id_aa64isar0_el1" : "=r"(features));
    return (features >> dot_product_bit) & 1;
}

#endif

int ovspec_cpu_features(void) { return has_dot_product() ? RUNS_NEON : 0; }

void choose_prefetch(void) {}

#else

#include <cpuid.h>

enum { BASIC_LEAF = 1, EXTENDED_LEAF = 7 };
// The registers that the operating system must save for a thread.
enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xE6 };

typedef struct {
    unsigned eax, ebx, ecx, edx;
} Leaf;

static Leaf read_leaf(unsigned leaf, unsigned subleaf) {
    Leaf found = {0};
    __get_cpuid_count(leaf, subleaf, &found.eax, &found.ebx, &found.ecx, &found.edx);
    return found;
}

static bool has_all(unsigned flags, unsigned wanted) { return (flags & wanted) == wanted; }

int ovspec_cpu_features(void) {
    if (!has_all(read_leaf(BASIC_LEAF, 0).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) {
        return 0;
    }
    unsigned saved = 0;
    __asm__("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    Leaf extended = read_leaf(EXTENDED_LEAF, 0);
    if (!has_all(saved, SAVES_YMM) || !has_all(extended.ebx, bit_AVX2 | bit_BMI | bit_BMI2)) {
        return 0;
    }
    int features = RUNS_AVX2;
    if (extended.eax >= 1 && has_all(read_leaf(EXTENDED_LEAF, 1).eax, bit_AVXVNNI)) {
        features |= RUNS_AVX_VNNI;
    }
    unsigned avx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL;
    if (has_all(saved, SAVES_ZMM) && has_all(extended.ebx, avx512) && has_all(extended.ecx, bit_AVX512VNNI)) {
        features |= RUNS_AVX512_VNNI;
    }
    return features;
}

// AMD's, from Zen 5 on, awaits 124 lines. Its earlier ones and Intel's await 24 or fewer.
void choose_prefetch(void) {
    const unsigned extended_family_shift = 20;
    const unsigned zen5_extended_family = 0xB;
    bool is_amd = read_leaf(0, 0).ebx == signature_AMD_ebx;
    uint8_t extended_family = read_leaf(BASIC_LEAF, 0).eax >> extended_family_shift;
    has_deep_first_level = is_amd && extended_family >= zen5_extended_family;
}

#endif
