// Picks a kernel set at run time.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.hpp"

namespace partywall {

// The sets that this CPU can run, slowest first.
std::vector<const Kernels*> supported_kernels();

// Throws std::invalid_argument unless this CPU can run the named set.
const Kernels& kernels_named(const std::string& name);

}  // namespace partywall
