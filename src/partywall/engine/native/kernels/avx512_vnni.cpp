#define PARTYWALL_WIDTH 16
#define PARTYWALL_VNNI
#include "kernels/x86.hpp"

namespace partywall {

extern const Kernels kAvx512VnniKernels = kernel_set("avx512-vnni");

}  // namespace partywall
