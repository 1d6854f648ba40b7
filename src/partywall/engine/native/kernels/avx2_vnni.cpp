#define PARTYWALL_WIDTH 8
#define PARTYWALL_VNNI
#include "kernels/x86.hpp"

namespace partywall {

extern const Kernels kAvx2VnniKernels = kernel_set("avx2-vnni");

}  // namespace partywall
