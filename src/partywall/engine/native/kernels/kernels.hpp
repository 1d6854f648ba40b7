// The operations that each instruction set provides. docs/arithmetic.md defines their results,
// which are the same bits in every set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace partywall {

// Outputs in a weight panel, tokens in a cache page, and lanes in every sum.
constexpr int kLanes = 16;
// Attention takes its softmax over spans of this many positions, counted from position 0.
constexpr int kSpan = 256;

// Inputs of a weight product that share one scale.
constexpr int kBlock = 256;

// Rows of floats. A row's storage always extends to a multiple of kLanes.
struct Rows {
  float* data;
  size_t stride;
};

// A row in fixed point is a run of 32-bit slots: for each block, its scale as a float and then
// its 16-bit integers, two to a slot.
enum class Operand { activation, weight, byte_weight };
constexpr int kSlotsPerBlock = 1 + kBlock / 2;

// Consecutive panels of a weight matrix. A panel is kLanes rows in fixed point, [slot][kLanes].
// With `bytes`, two slots of integers share one: the first has its high bytes, the second its low.
struct Panels {
  const uint32_t* words;
  int count;
  int slots;
  bool bytes;
};

constexpr int kNoWindow = 1 << 30;

// Consecutive tokens of one sequence, attending through one key-value head.
struct AttentionTask {
  Rows queries;  // [tokens * group][key_size]
  int tokens;    // no more than the window
  int group;     // query heads that share the key-value head
  int key_size;
  int value_size;
  int window;  // the positions that a token sees, with its own
  int first_position;
  // Each page's keys, [padded key_size][kLanes], then its values, [kLanes][padded value_size],
  // both f16, start at pages[i] + offset. A page that no token sees is never touched.
  uint16_t* const* pages;
  size_t offset;
  Rows out;        // [tokens * group][value_size]
  float* scratch;  // [tokens * group][kAttentionRowScratch + padded value_size]
};

// Floats of AttentionTask::scratch for each query row, beyond its padded value size.
constexpr int kAttentionRowScratch = kSpan + kLanes;

// Consecutive tokens of one sequence, passing through one head's recurrent state.
struct DeltaRuleTask {
  Rows queries;  // [tokens][key_size]
  Rows keys;     // [tokens][key_size]
  Rows gates;    // [tokens][2]: the share of the state that is kept, and the strength of the write
  Rows values;   // [tokens][padded value_size], which the outputs replace
  int tokens;
  int key_size;
  int value_size;
  float* state;  // [panel of values][key_size][kLanes]
};

enum class Activation { silu, gelu_tanh, sigmoid };

// Where a `count` is not a multiple of kLanes, the padding is read and written too.
struct Kernels {
  const char* name;
  // `in` is [rows][slots], in fixed point, and `out` is [rows][weights.count * kLanes].
  void (*matmul)(Rows in, int rows, Panels weights, Rows out);
  void (*attend)(const AttentionTask& task);
  void (*delta_rule)(const DeltaRuleTask& task);
  // The padding of `in` must be zero.
  void (*to_fixed_point)(const float* in, int count, Operand operand, float* slots);
  void (*to_f16)(const float* in, int count, uint16_t* out);
  // Rounds in place to 13 significant bits, whose product with an f16 is exact in a float.
  void (*shorten)(float* values, int count);
  void (*rms_norm)(const float* in, const float* norm_weight, int count, float epsilon, float* out);
  // In place.
  void (*activate)(Activation activation, float* values, int count);
  // `in` alternates kLanes gates with kLanes values; `out` gets `count` of f(gate) * value.
  void (*activate_and_mul)(Activation activation, const float* in, int count, float* out);
  // In place. The padding must be zero, and stays so.
  void (*layer_norm)(float* values, const float* norm_weight, const float* bias, int count,
                     float epsilon);
  // `in` and `out` must not overlap.
  void (*gelu)(const float* in, int count, float* out);
  // Replaces x by exp((x - max) * scale), stores the max and returns the sum.
  float (*exponentiate)(float* values, int count, float scale, float* max);
};

}  // namespace partywall
