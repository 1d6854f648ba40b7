// Gathers the kernels into a set. Before including this, an instruction set defines
// PARTYWALL_WIDTH (floats in a vector) and PARTYWALL_ACCUMULATORS (registers to spend on sums),
// PARTYWALL_QUADS if it has add_quads, and PARTYWALL_SIGNED_WEIGHTS if add_bytes takes those.
#pragma once

#include "kernels/attention.hpp"
#include "kernels/delta_rule.hpp"
#include "kernels/elementwise.hpp"
#include "kernels/integer_attention.hpp"
#include "kernels/products.hpp"
#include "kernels/rotation.hpp"

namespace partywall {
namespace {

constexpr Kernels kernel_set(const char* name) {
  return {
      name,       matmul,      attend,       attend_in_integers, append_integers,  wipe_integers,
      delta_rule, rotate,      to_operand,   to_fixed_point,     grid_errors,      to_f16,
      shorten,    rms_norm,    add_multiple, activate,           activate_and_mul, layer_norm,
      gelu,       exponentiate};
}

}  // namespace
}  // namespace partywall
