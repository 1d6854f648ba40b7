#include "kernels/avx512.hpp"

namespace partywall {
namespace {

Words add_pairs(Words a, Words b, Words sum) {
  return sum + Words(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}

}  // namespace

extern const Kernels kAvx512Kernels = kernel_set("avx512");

}  // namespace partywall
