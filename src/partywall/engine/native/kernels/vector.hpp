// Vector types of PARTYWALL_WIDTH floats, and the operations that need no intrinsic.
//
// The headers in this folder are compiled once for each instruction set. They stay in an unnamed
// namespace and use no library templates, because the linker would otherwise merge their copies
// and could hand AVX-512 code to a CPU without it.
#pragma once

#include "kernels/kernels.hpp"

#define PARTYWALL_INLINE inline __attribute__((always_inline))
#define PARTYWALL_TILE __attribute__((noinline, flatten))
#define PARTYWALL_UNROLL _Pragma("GCC unroll 16")

namespace partywall {
namespace {

constexpr int kWidth = PARTYWALL_WIDTH;
constexpr int kVectorsPerPanel = kLanes / kWidth;

using Floats = float __attribute__((vector_size(kWidth * 4)));
using Words = uint32_t __attribute__((vector_size(kWidth * 4)));
using Ints = int32_t __attribute__((vector_size(kWidth * 4)));
using Shorts = int16_t __attribute__((vector_size(kWidth * 4)));
using F16s = uint16_t __attribute__((vector_size(kWidth * 2)));

// Each instruction set defines these three. The product in multiply_add must be exact; add_pairs
// takes each word as two signed 16-bit integers and adds both their products.
PARTYWALL_INLINE Floats multiply_add(Floats a, Floats b, Floats sum);
PARTYWALL_INLINE Words add_pairs(Words a, Words b, Words sum);
PARTYWALL_INLINE Floats widen(F16s values);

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

constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a > b ? a : b; }
constexpr int panels_for(int count) { return (count + kLanes - 1) / kLanes; }

}  // namespace
}  // namespace partywall
