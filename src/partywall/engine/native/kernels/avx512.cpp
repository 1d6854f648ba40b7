#define PARTYWALL_WIDTH 16
#include "kernels/x86.hpp"

namespace partywall {

extern const Kernels kAvx512Kernels = kernel_set("avx512");

}  // namespace partywall
