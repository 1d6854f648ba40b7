// The transcendental functions that are not vectorised. libm's differ between systems; these are
// Taylor series in doubles, the same everywhere.
#pragma once

#include <cfenv>
#include <cmath>

namespace partywall {

struct Rotation {
  float cosine, sine;
};

inline Rotation rotation_by(double revolutions) {
  const double angle = (revolutions - std::floor(revolutions + 0.5)) * 0x1.921fb54442d18p2;
  double cosine = 1;
  double sine = 1;
  for (int n = 24; n > 0; n -= 2) {
    cosine = 1 - cosine * (angle * angle / (n * (n - 1)));
    sine = 1 - sine * (angle * angle / (n * (n + 1)));
  }
  return {float(cosine), float(sine * angle)};
}

// ln(x) for x > 0, from ln(m) = 2 atanh((m - 1) / (m + 1)) with m in [1, 2).
inline double logarithm(double x) {
  int exponent;
  const double mantissa = 2 * std::frexp(x, &exponent);
  const double ratio = (mantissa - 1) / (mantissa + 1);
  double series = 0;
  for (int n = 25; n > 0; n -= 2) series = series * (ratio * ratio) + 1.0 / n;
  return 2 * ratio * series + (exponent - 1) * 0x1.62e42fefa39efp-1;
}

// exp(x) for x <= 0, as 2^n * exp(r) with |r| <= ln(2) / 2. Zero below -700.
inline double decay(double x) {
  if (!(x >= -700)) return x < 0 ? 0 : x;
  const double n = std::floor(x * 0x1.71547652b82fep0 + 0.5);
  const double r = x - n * 0x1.62e42fefa39efp-1;
  double series = 1;
  for (int k = 12; k > 0; k--) series = 1 + series * (r / k);
  return std::ldexp(series, int(n));
}

inline double sigmoid(double x) {
  const double small = decay(-std::abs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

inline double growth(double x) { return x > 0 ? 1 / decay(-x) : decay(x); }

inline double softplus(double x) { return (x > 0 ? x : 0) + logarithm(1 + decay(-std::abs(x))); }

inline double hyperbolic_tangent(double x) { return 2 * sigmoid(2 * x) - 1; }

// Another library in the process may have changed the rounding mode or turned denormals off.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

}  // namespace partywall
