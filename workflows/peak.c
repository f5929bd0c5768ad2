// Nothing but the kernels' product of bytes, on registers: the most that a core
// can multiply. For measure_kernels.py.
#include "../native/vector.h"

enum { CHAINS = 12 }; // enough that no product waits for another

#ifdef __aarch64__
#define IN_REGISTER "+w"
#else
#define IN_REGISTER "+v"
#endif

// Returns how many products it has added up.
__attribute__((visibility("default"))) int64_t multiply_for(int64_t rounds) {
  Ints sums[CHAINS] = {0};
  Bits weights = {0};
  Ints inputs = {0};
  for (int64_t round = 0; round < rounds; round++) {
    UNROLL for (int chain = 0; chain < CHAINS; chain++) {
      // The compiler must take these as unknown, or it would work the sums out
      // beforehand.
      __asm__ volatile(""
                       : IN_REGISTER(sums[chain]), IN_REGISTER(weights),
                         IN_REGISTER(inputs));
      sums[chain] = dot_small_bytes(sums[chain], weights, inputs);
    }
  }
  return rounds * CHAINS * VECTOR_BYTES;
}
