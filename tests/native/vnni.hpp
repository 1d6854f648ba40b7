// Runs the VNNI kernel sets, as they are compiled, on a CPU without VNNI. qemu lacks it too, so
// each of those instructions traps, and is carried out on the registers that Linux saved.
#pragma once

#include <cpuid.h>
#include <signal.h>
#include <ucontext.h>

#include <cstdlib>
#include <cstring>
#include <iterator>

#include "kernels/choose.hpp"

namespace partywall {

extern const Kernels kAvx2VnniKernels, kAvx512VnniKernels;

namespace vnni {

// In bytes. Only the forms that the kernels use are decoded: three registers, and no mask.
struct Instruction {
  int length, width;
  int opcode;
  int sums, first, second;
};

constexpr int kVpdpbusd = 0x50, kVpdpwssd = 0x52;

inline Instruction decode(const uint8_t* code) {
  const bool is_vex = code[0] == 0xc4 && (code[1] & 0x1f) == 2 && (code[2] & 0x87) == 5;
  const bool is_evex =
      code[0] == 0x62 && (code[1] & 0x0f) == 2 && (code[2] & 0x87) == 5 && (code[3] & 0xf7) == 0x40;
  const int length = is_evex ? 6 : 5;
  const int opcode = code[length - 2], modrm = code[length - 1];
  const bool is_dot = opcode == kVpdpbusd || opcode == kVpdpwssd;
  if (!(is_vex || is_evex) || !is_dot || modrm >> 6 != 3) std::abort();
  // The prefix has the registers' high bits, inverted.
  const auto bit = [&](int byte, int place) { return ~code[byte] >> place & 1; };
  return {length,
          is_evex ? 64 : 32,
          opcode,
          (modrm >> 3 & 7) | bit(1, 7) << 3 | (is_evex && bit(1, 4)) << 4,
          (~code[2] >> 3 & 15) | (is_evex && bit(3, 3)) << 4,
          (modrm & 7) | bit(1, 5) << 3 | (is_evex && bit(1, 6)) << 4};
}

// XSAVE keeps a register in pieces, each in a numbered component with the same piece of 15 others.
constexpr int kXmm = 1, kYmmHigh = 2, kZmmHigh = 6, kLastZmms = 7;
constexpr int kInUseOffset = 512;
inline unsigned component_offsets[8] = {0, 160};

inline uint8_t* word_of(uint8_t* saved, int reg, int byte) {
  const int component = reg >= 16 ? kLastZmms : byte < 16 ? kXmm : byte < 32 ? kYmmHigh : kZmmHigh;
  const int piece = component == kLastZmms ? 64 : component == kZmmHigh ? 32 : 16;
  uint8_t* start = saved + component_offsets[component];
  // A component that is not in use stands for zeros, whatever its memory holds.
  if (!(saved[kInUseOffset] >> component & 1)) std::memset(start, 0, 16 * piece);
  saved[kInUseOffset] |= 1 << component;
  return start + reg % 16 * piece + byte % piece;
}

template <class First, class Second>
uint32_t dot(const uint8_t* first, const uint8_t* second) {
  First a[4 / sizeof(First)];
  Second b[4 / sizeof(Second)];
  std::memcpy(a, first, 4);
  std::memcpy(b, second, 4);
  uint32_t sum = 0;
  for (size_t i = 0; i < std::size(a); i++) sum += uint32_t(a[i] * b[i]);
  return sum;
}

inline void carry_out(int, siginfo_t*, void* context) {
  mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
  uint8_t* saved = reinterpret_cast<uint8_t*>(machine.fpregs);
  const Instruction it = decode(reinterpret_cast<const uint8_t*>(machine.gregs[REG_RIP]));
  const auto product = it.opcode == kVpdpbusd ? dot<uint8_t, int8_t> : dot<int16_t, int16_t>;
  for (int byte = 0; byte < it.width; byte += 4) {
    uint8_t* place = word_of(saved, it.sums, byte);
    uint32_t sum;
    std::memcpy(&sum, place, 4);
    sum += product(word_of(saved, it.first, byte), word_of(saved, it.second, byte));
    std::memcpy(place, &sum, 4);
  }
  machine.gregs[REG_RIP] += it.length;
}

// The set of that name, whether or not this CPU has its VNNI. It must have the rest.
inline const Kernels& emulated(const std::string& name) {
  for (const int component : {kYmmHigh, kZmmHigh, kLastZmms}) {
    unsigned other;
    __get_cpuid_count(0xd, component, &other, &component_offsets[component], &other, &other);
  }
  struct sigaction action{};
  action.sa_sigaction = carry_out;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
  return name == kAvx2VnniKernels.name ? kAvx2VnniKernels : kAvx512VnniKernels;
}

}  // namespace vnni
}  // namespace partywall
