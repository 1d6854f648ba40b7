// Vector types of PARTYWALL_WIDTH floats, and the operations that need no intrinsic.
//
// The headers in this folder are compiled once for each instruction set. They stay in an unnamed
// namespace and use no library templates, because the linker would otherwise merge their copies
// and could hand AVX-512 code to a CPU without it.
#pragma once

#include "kernels/kernels.hpp"

#define PARTYWALL_INLINE inline __attribute__((always_inline))
#define PARTYWALL_TILE __attribute__((noinline, flatten))
#define PARTYWALL_UNROLL _Pragma("GCC unroll 64")

namespace partywall {
namespace {

constexpr int kWidth = PARTYWALL_WIDTH;
constexpr int kVectorsPerPanel = kLanes / kWidth;

using Floats = float __attribute__((vector_size(kWidth * 4)));
using Words = uint32_t __attribute__((vector_size(kWidth * 4)));
using Ints = int32_t __attribute__((vector_size(kWidth * 4)));
using Shorts = int16_t __attribute__((vector_size(kWidth * 4)));
using Halves = uint16_t __attribute__((vector_size(kWidth * 4)));
using Bytes = uint8_t __attribute__((vector_size(kWidth)));
using F16s = uint16_t __attribute__((vector_size(kWidth * 2)));

// Each instruction set defines these. The product in multiply_add must be exact.
PARTYWALL_INLINE Floats multiply_add(Floats a, Floats b, Floats sum);
PARTYWALL_INLINE Floats widen(F16s values);
// Of words that are each within a signed byte.
PARTYWALL_INLINE Bytes to_bytes(Ints words);
// Takes each word as two signed 16-bit integers, and adds both their products. Every word of `a`
// is the same.
PARTYWALL_INLINE Words add_pairs(Words a, Words b, Words sum);
// (a * b + 2^14) >> 15.
PARTYWALL_INLINE Shorts rounded_product(Shorts a, Shorts b);
// Takes each word as four bytes, and adds their products. Without add_quads, it leaves two 16-bit
// sums in each word, which wrap. So it is only for nibbles, and for bytes of a reduced range.
PARTYWALL_INLINE Words add_bytes(Words inputs, Words codes, Words sum);
// Adds a sum from add_bytes, times a number below 2^15 that has been through for_each_sum.
PARTYWALL_INLINE Words add_scaled(Words part, Words times, Words sum);

// As add_bytes, for any four bytes of weights, where one instruction does that.
#ifdef PARTYWALL_QUADS
constexpr bool kHasQuads = true;
PARTYWALL_INLINE Words add_quads(Words inputs, Words weights, Words sum);
#else
constexpr bool kHasQuads = false;
constexpr auto add_quads = nullptr;
#endif

template <class Word>
PARTYWALL_INLINE Word in_both_halves(Word low) {
  return low | low << 16;
}

// Repeats a number for each sum that add_bytes leaves in a word.
template <class Word>
PARTYWALL_INLINE Word for_each_sum(Word low) {
  return kHasQuads ? low : in_both_halves(low);
}

// As add_bytes and add_quads take them. The inputs always are.
#ifdef PARTYWALL_SIGNED_WEIGHTS
constexpr bool kWeightBytesAreSigned = true;
#else
constexpr bool kWeightBytesAreSigned = false;
#endif

template <class Vector = Floats, class Element>
PARTYWALL_INLINE Vector load(const Element* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector, class Element>
PARTYWALL_INLINE void store(Element* to, Vector vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

PARTYWALL_INLINE Floats splat(float value) { return value - Floats{}; }

template <class Vector>
PARTYWALL_INLINE Vector select(Ints mask, Vector yes, Vector no) {
  return mask ? yes : no;
}

// Lane i gets lane from(i).
template <class Vector, class From>
PARTYWALL_INLINE Vector shuffled(Vector x, From from) {
#ifdef __clang__
  Vector result;
  PARTYWALL_UNROLL
  for (int i = 0; i < kWidth; i++) result[i] = x[from(i)];
  return result;
#else
  Ints places;
  PARTYWALL_UNROLL
  for (int i = 0; i < kWidth; i++) places[i] = from(i);
  return __builtin_shuffle(x, places);
#endif
}

template <int Distance, class Vector>
PARTYWALL_INLINE Vector exchanged(Vector x) {
  return shuffled(x, [](int i) { return i ^ Distance; });
}

constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a > b ? a : b; }
constexpr int panels_for(int count) { return (count + kLanes - 1) / kLanes; }

}  // namespace
}  // namespace partywall
