// The Hadamard rotation. It spreads an outlier over its block, so that 8 bits and one scale are
// enough for all of it. It keeps dot products, and undoes itself.
#pragma once

#include "kernels/vector.hpp"

namespace partywall {
namespace {

// The stages whose pairs lie within one vector.
template <int Distance = 1>
PARTYWALL_INLINE Floats butterflies(Floats x) {
  if constexpr (Distance == kWidth) {
    return x;
  } else {
    Floats signs;
    PARTYWALL_UNROLL
    for (int i = 0; i < kWidth; i++) signs[i] = i & Distance ? -1 : 1;
    return butterflies<2 * Distance>(multiply_add(x, signs, exchanged<Distance>(x)));
  }
}

template <int Count>
PARTYWALL_INLINE void transform(const float* in, Floats* vectors) {
  if constexpr (Count == 1) {
    *vectors = butterflies(load(in));
  } else {
    constexpr int kHalf = Count / 2;
    transform<kHalf>(in, vectors);
    transform<kHalf>(in + kHalf * kWidth, vectors + kHalf);
    PARTYWALL_UNROLL
    for (int v = 0; v < kHalf; v++) {
      const Floats sum = vectors[v] + vectors[kHalf + v];
      vectors[kHalf + v] = vectors[v] - vectors[kHalf + v];
      vectors[v] = sum;
    }
  }
}

// What is left after the whole blocks goes in powers of two, largest first.
template <int Size = kBlock>
void rotate_pieces(const float* in, int count, float* out) {
  const float scale = 1.0f / __builtin_sqrtf(Size);
  for (; count >= Size; count -= Size, in += Size, out += Size) {
    Floats vectors[Size / kWidth];
    transform<Size / kWidth>(in, vectors);
    PARTYWALL_UNROLL
    for (int v = 0; v < Size / kWidth; v++) store(out + v * kWidth, vectors[v] * scale);
  }
  if constexpr (Size > kLanes) rotate_pieces<Size / 2>(in, count, out);
}

void rotate(const float* in, int count, float* out) {
  rotate_pieces(in, panels_for(count) * kLanes, out);
}

}  // namespace
}  // namespace partywall
