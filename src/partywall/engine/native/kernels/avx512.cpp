#include "kernels/avx512.hpp"

namespace partywall {
namespace {

Words add_pairs(Words a, Words b, Words sum) {
  Words products;  // as in avx2.cpp
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
  return sum;
}

}  // namespace

extern const Kernels kAvx512Kernels = kernel_set("avx512");

}  // namespace partywall
