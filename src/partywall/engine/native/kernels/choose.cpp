#include "kernels/choose.hpp"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace partywall {

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx2VnniKernels, kAvx512Kernels,
    kAvx512VnniKernels, kNeonKernels, kNeonDotKernels;

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> sets{&kPortableKernels};
#if defined(__x86_64__)
  // Every CPU that has these two also has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.push_back(&kAvx2Kernels);
    unsigned features, other;
    if (__get_cpuid_count(7, 1, &features, &other, &other, &other) && (features & bit_AVXVNNI)) {
      sets.push_back(&kAvx2VnniKernels);
    }
    if (__builtin_cpu_supports("avx512bw")) {
      sets.push_back(&kAvx512Kernels);
      if (__builtin_cpu_supports("avx512vnni")) sets.push_back(&kAvx512VnniKernels);
    }
  }
#elif defined(__aarch64__)
  sets.push_back(&kNeonKernels);
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back(&kNeonDotKernels);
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
