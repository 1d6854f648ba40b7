// Rounding, exp, and sums in fixed lanes. Only IEEE add, multiply, divide and square root appear.
#pragma once

#include "kernels/vector.hpp"

namespace partywall {
namespace {

constexpr uint32_t kSignBit = 0x80000000u;
constexpr float kInfinity = __builtin_inff();
// Adding this leaves the nearest whole number in a float's low bits.
constexpr float kRounder = 0x1.8p23f;

constexpr int32_t bits_of_power_of_two(int exponent) { return (exponent + 127) << 23; }

PARTYWALL_INLINE Words shift_to_nearest_even(Words bits, int shift) {
  return (bits + ((1u << (shift - 1)) - 1) + ((bits >> shift) & 1)) >> shift;
}

// To 13 significant bits. The limits keep a product with an f16 clear of denormals and overflow,
// which is where a fused and an unfused multiply-add would part ways.
PARTYWALL_INLINE Floats shortened(Floats x) {
  const Ints magnitude = Ints(Words(x) & ~kSignBit);
  Floats result = Floats(shift_to_nearest_even(Words(x), 11) << 11);
  result = select(magnitude < bits_of_power_of_two(-48), Floats{}, result);
  return select(magnitude >= bits_of_power_of_two(60), splat(__builtin_nanf("")), result);
}

// To the nearest f16. Whatever is out of range becomes an infinity.
PARTYWALL_INLINE F16s narrowed(Floats x) {
  const Words magnitude = Words(x) & ~kSignBit;
  const Words normal = shift_to_nearest_even(magnitude - (112u << 23), 13);
  // Adding a half leaves exactly the digits of an f16 denormal in the low bits.
  const Words denormal = Words(Floats(magnitude) + 0.5f) - Words(splat(0.5f));
  Words half = select(Ints(magnitude) < bits_of_power_of_two(-14), denormal, normal);
  half = select(Ints(magnitude) >= bits_of_power_of_two(16), Words{} + 0x7c00u, half);
  return __builtin_convertvector(half | ((Words(x) & kSignBit) >> 16), F16s);
}

// exp(x) for x <= 0, as 2^n * exp(r) with |r| <= ln(2) / 2. Zero below -80.
PARTYWALL_INLINE Floats exponential(Floats x) {
  const Floats shifted = x * 0x1.715476p0f + kRounder;
  const Floats n = shifted - kRounder;
  const Floats r = (x - n * 0x1.62e4p-1f) - n * 0x1.7f7d1cp-20f;
  Floats series = r * (1.0f / 720) + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  series = series * r + 1.0f;
  return select(x < -80.0f, Floats{}, series * Floats((Words(shifted) + 127) << 23));
}

// Element i joins lane i % kLanes, in order; then the lanes fold in halves.
template <class Term, class Join>
PARTYWALL_INLINE float reduce(int count, float start, Term term, Join join) {
  Floats lanes[kVectorsPerPanel];
  for (Floats& lane : lanes) lane = splat(start);
  for (int i = 0; i < count; i += kLanes) {
    PARTYWALL_UNROLL
    for (int v = 0; v < kVectorsPerPanel; v++) lanes[v] = join(lanes[v], term(i + v * kWidth));
  }
  float folded[kLanes];
  __builtin_memcpy(folded, lanes, sizeof folded);
  PARTYWALL_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) {
    PARTYWALL_UNROLL
    for (int i = 0; i < half; i++) folded[i] = join(folded[i], folded[i + half]);
  }
  return folded[0];
}

template <class Term>
PARTYWALL_INLINE float sum_of(int count, Term term) {
  return reduce(count, 0.0f, term, [](auto a, auto b) { return a + b; });
}

template <class Term>
PARTYWALL_INLINE float max_of(int count, Term term) {
  return reduce(count, -kInfinity, term, [](auto a, auto b) { return a > b ? a : b; });
}

template <class Finish>
PARTYWALL_INLINE float exponentiate_with(float* values, int count, float* max, Finish finish) {
  // The padding is overwritten, not multiplied by zero: a NaN there would survive that.
  for (int i = count; i % kLanes != 0; i++) values[i] = -kInfinity;
  const float largest = *max = max_of(count, [&](int i) { return load(values + i); });
  return sum_of(count, [&](int i) {
    const Floats weights = finish(load(values + i) - largest);
    store(values + i, weights);
    return weights;
  });
}

float exponentiate(float* values, int count, float scale, float* max) {
  return exponentiate_with(values, count, max, [&](Floats x) { return exponential(x * scale); });
}

void shorten(float* values, int count) {
  for (int i = 0; i < panels_for(count) * kLanes; i += kWidth) {
    store(values + i, shortened(load(values + i)));
  }
}

void to_f16(const float* in, int count, uint16_t* out) {
  for (int i = 0; i < panels_for(count) * kLanes; i += kWidth) {
    store(out + i, narrowed(load(in + i)));
  }
}

void rms_norm(const float* in, const float* norm_weight, int count, float epsilon, float* out) {
  const float squares = sum_of(count, [&](int i) { return load(in + i) * load(in + i); });
  const float scale = 1.0f / __builtin_sqrtf(squares / float(count) + epsilon);
  for (int i = 0; i < panels_for(count) * kLanes; i += kWidth) {
    store(out + i, load(in + i) * scale * load(norm_weight + i));
  }
}

void add_multiple(const float* values, float multiplier, int count, float* sums) {
  int i = 0;
  for (; i + kWidth <= count; i += kWidth)
    store(sums + i, load(sums + i) + load(values + i) * multiplier);
  for (; i < count; i++) sums[i] += values[i] * multiplier;
}

// Each is a factor times a sigmoid. For GELU, (1 + tanh(u)) / 2 is the sigmoid of 2u.
PARTYWALL_INLINE Floats activated(Activation activation, Floats x) {
  const Floats factor = activation == Activation::sigmoid ? splat(1) : x;
  if (activation == Activation::gelu_tanh) x *= x * x * 0.0713548163f + 1.59576912f;
  const Floats decay = exponential(Floats(Words(x) | kSignBit));
  return select(x < 0.0f, factor * decay, factor) / (decay + 1.0f);
}

void activate(Activation activation, float* values, int count) {
  for (int i = 0; i < panels_for(count) * kLanes; i += kWidth) {
    store(values + i, activated(activation, load(values + i)));
  }
}

void activate_and_mul(Activation activation, const float* in, int count, float* out) {
  for (int i = 0; i < count; i += kWidth) {
    const float* gates = in + i + i / kLanes * kLanes;
    store(out + i, activated(activation, load(gates)) * load(gates + kLanes));
  }
}

void layer_norm(float* values, const float* norm_weight, const float* bias, int count,
                float epsilon) {
  const float mean = sum_of(count, [&](int i) { return load(values + i); }) / float(count);
  // So that the padding adds nothing to the variance.
  for (int i = count; i % kLanes != 0; i++) values[i] = mean;
  const auto centred = [&](int i) { return load(values + i) - mean; };
  const float squares = sum_of(count, [&](int i) { return centred(i) * centred(i); });
  const float scale = 1.0f / __builtin_sqrtf(squares / float(count) + epsilon);
  for (int i = 0; i < panels_for(count) * kLanes; i += kWidth) {
    store(values + i, centred(i) * scale * load(norm_weight + i) + load(bias + i));
  }
}

// x * Phi(x), as max(x, 0) - |x| * Phi(-|x|). The polynomial is a minimax fit to ln(2 * Phi(-a))
// for a up to 6, beyond which the second term is lost in rounding.
void gelu(const float* in, int count, float* out) {
  const auto clamped_magnitude = [&](int i) {
    const Floats magnitude = Floats(load<Words>(in + i) & ~kSignBit);
    return select(magnitude < 6.0f, magnitude, splat(6.0f));
  };
  // In one loop, the chain of operations is too long for the CPU to overlap with the next.
  const int end = panels_for(count) * kLanes;
  for (int i = 0; i < end; i += kWidth) {
    const Floats a = clamped_magnitude(i);
    Floats fit = a * 1.84199762e-05f - 0.000492840889f;
    fit = fit * a + 0.00546594523f;
    fit = fit * a - 0.0368097425f;
    fit = fit * a - 0.318155825f;
    fit = fit * a - 0.797900915f;
    store(out + i, fit * a);
  }
  for (int i = 0; i < end; i += kWidth) {
    const Floats x = load(in + i);
    const Floats tail = clamped_magnitude(i) * 0.5f * exponential(load(out + i));
    store(out + i, select(x < 0.0f, Floats{}, x) - tail);
  }
}

}  // namespace
}  // namespace partywall
