// Gathers the kernels into a set. Before including this, an instruction set defines
// PARTYWALL_WIDTH (floats in a vector) and PARTYWALL_ACCUMULATORS (registers to spend on sums).
#pragma once

#include "kernels/attention.hpp"
#include "kernels/delta_rule.hpp"
#include "kernels/elementwise.hpp"
#include "kernels/fixed_point.hpp"

namespace partywall {
namespace {

constexpr Kernels kernel_set(const char* name) {
  return {name,     matmul,   attend,           delta_rule, to_fixed_point, to_f16,      shorten,
          rms_norm, activate, activate_and_mul, layer_norm, gelu,           exponentiate};
}

}  // namespace
}  // namespace partywall
