#include "kernels/avx512.hpp"

namespace partywall {
namespace {

Words add_pairs(Words a, Words b, Words sum) {
  // GCC 12 copies every sum out of its register and back around the intrinsic.
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

}  // namespace

extern const Kernels kAvx512VnniKernels = kernel_set("avx512-vnni");

}  // namespace partywall
