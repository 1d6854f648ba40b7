// What the x86 sets have in common. Before including this, a set defines PARTYWALL_WIDTH, and
// PARTYWALL_VNNI if it has those instructions.
//
// The sums are in assembly. Given intrinsics, GCC regroups the additions and runs out of registers,
// or copies every sum out of its register and back.
#pragma once

#include <immintrin.h>

#if PARTYWALL_WIDTH == 16
#define PARTYWALL_ACCUMULATORS 24
#define PARTYWALL_ENCODING ""
#else
#define PARTYWALL_ACCUMULATORS 12
#define PARTYWALL_ENCODING "%{vex%} "  // or it would need AVX-512
#endif
#ifdef PARTYWALL_VNNI
#define PARTYWALL_QUADS
#endif
#include "kernels/set.hpp"

namespace partywall {
namespace {

#if PARTYWALL_WIDTH == 16
Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }

Floats widen(F16s values) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(values)); }

Bytes to_bytes(Ints words) { return Bytes(_mm512_maskz_cvtepi32_epi8(0xffff, __m512i(words))); }
#else
Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }

Floats widen(F16s values) { return _mm256_cvtph_ps(__m128i(values)); }

Bytes to_bytes(Ints words) {
  const __m256i all = __m256i(words);
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  return Bytes(_mm_packs_epi16(halves, halves)[0]);
}
#endif

Shorts rounded_product(Shorts a, Shorts b) {
  asm("vpmulhrsw %1, %0, %0" : "+v"(a) : "vm"(b));
  return a;
}

#ifdef PARTYWALL_VNNI
Words add_pairs(Words a, Words b, Words sum) {
  asm(PARTYWALL_ENCODING "vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

Words add_quads(Words inputs, Words weights, Words sum) {
  asm(PARTYWALL_ENCODING "vpdpbusd %1, %2, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
  return sum;
}

// Volatile, so that it stays among the prefetches.
Words add_bytes(Words inputs, Words codes, Words sum) {
  asm volatile(PARTYWALL_ENCODING "vpdpbusd %1, %2, %0" : "+v"(sum) : "v"(inputs), "v"(codes));
  return sum;
}

Words add_scaled(Words part, Words times, Words sum) { return sum + part * times; }
#else
Words add_pairs(Words a, Words b, Words sum) {
  Words products;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
  return sum;
}

// The instruction saturates on whole bytes, but cannot on nibbles or in a reduced range.
Words add_bytes(Words inputs, Words codes, Words sum) {
  Words products;
  // A sum that starts at zero needs no addition, which the compiler cannot see in assembly.
  if (__builtin_constant_p(sum)) {
    asm("vpmaddubsw %1, %2, %0" : "=v"(products) : "v"(inputs), "v"(codes));
    return Words(Halves(sum) + Halves(products));
  }
  asm("vpmaddubsw %2, %3, %1; vpaddw %1, %0, %0"
      : "+v"(sum), "=&v"(products)
      : "v"(inputs), "v"(codes));
  return sum;
}

Words add_scaled(Words part, Words times, Words sum) { return add_pairs(times, part, sum); }
#endif

}  // namespace
}  // namespace partywall
