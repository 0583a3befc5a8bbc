// The numbers of `Uniform` in runtime/randomness.py, bit for bit.
#include "host.h"

namespace {

template <class Word> INLINE Word scrambled(Word x) {
  for (int round = 0; round < 2; round++) x = (x ^ x >> 16) * 0x45D9F3Bu;
  return x ^ x >> 16;
}

}  // namespace

// (an int64 key, a tensor of the wanted shape) -> numbers strictly between 0 and 1
KERNEL(Uniform, 3) {
  uint64_t key;
  std::memcpy(&key, args[0].data, sizeof key);
  uint32_t stream = scrambled(scrambled(uint32_t(key)) ^ uint32_t(key >> 32));
  Words lanes;
  for (Index i = 0; i < LANES; i++) lanes[i] = i;
  each_vector(args[2].size(), [&](Index i, Index count) {
    IntVec bits = IntVec(scrambled(scrambled(lanes + uint32_t(i)) ^ stream) >> 9);
    store(args[2].data + i, (__builtin_convertvector(bits, Vec) + 0.5f) * 0x1p-23f, count);
  });
}
