#define PARTYWALL_WIDTH 8
#include "kernels/x86.hpp"

namespace partywall {

extern const Kernels kAvx2Kernels = kernel_set("avx2");

}  // namespace partywall
