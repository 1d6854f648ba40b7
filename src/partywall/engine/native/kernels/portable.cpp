#define PARTYWALL_WIDTH 4
#define PARTYWALL_ACCUMULATORS 8
#include "kernels/set.hpp"

namespace partywall {
namespace {

Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }

Words add_pairs(Words a, Words b, Words sum) {
  const auto low = [](Words words) { return Words(Ints(words << 16) >> 16); };
  const auto high = [](Words words) { return Words(Ints(words) >> 16); };
  return sum + low(a) * low(b) + high(a) * high(b);
}

Shorts rounded_product(Shorts a, Shorts b) {
  for (int i = 0; i < 2 * kWidth; i++) a[i] = int16_t((a[i] * b[i] + 0x4000) >> 15);
  return a;
}

Words add_bytes(Words inputs, Words codes, Words sum) {
  const Halves low = Halves(Shorts(inputs << 8) >> 8) * (Halves(codes) & 0xff);
  return Words(Halves(sum) + low + Halves(Shorts(inputs) >> 8) * (Halves(codes) >> 8));
}

Words add_scaled(Words part, Words times, Words sum) { return add_pairs(times, part, sum); }

Bytes to_bytes(Ints words) { return __builtin_convertvector(words, Bytes); }

Floats widen(F16s values) {
  const Words bits = __builtin_convertvector(values, Words);
  const Words shifted = (bits & 0x7fffu) << 13;
  const Words magnitude = select(Ints(shifted) >= 0x7c00 << 13, shifted | 0x7f800000u,
                                 Words(Floats(shifted) * 0x1p112f));
  return Floats(magnitude | ((bits & 0x8000u) << 16));
}

}  // namespace

extern const Kernels kPortableKernels = kernel_set("portable");

}  // namespace partywall
