#include "kernels/choose.hpp"

#include <stdexcept>

namespace partywall {

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels, kAvx512VnniKernels,
    kNeonKernels;

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> sets{&kPortableKernels};
#if defined(__x86_64__)
  // Every CPU that has these two also has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.push_back(&kAvx2Kernels);
    if (__builtin_cpu_supports("avx512bw")) {
      sets.push_back(&kAvx512Kernels);
      if (__builtin_cpu_supports("avx512vnni")) sets.push_back(&kAvx512VnniKernels);
    }
  }
#elif defined(__aarch64__)
  sets.push_back(&kNeonKernels);
#endif
  return sets;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* set : supported_kernels()) {
    if (name == set->name) return *set;
  }
  throw std::invalid_argument("this CPU cannot run the kernel set " + name);
}

}  // namespace partywall
