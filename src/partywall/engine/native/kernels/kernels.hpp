// The operations that each instruction set provides. docs/arithmetic.md defines their results,
// which are the same bits in every set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/packing.hpp"

namespace partywall {

// Outputs in a weight panel, tokens in a cache page, and lanes in every sum.
constexpr int kLanes = 16;
// Attention takes its softmax over spans of this many positions, counted from position 0.
constexpr int kSpan = 256;

// Rows of floats. A row's storage always extends to a multiple of kLanes.
struct Rows {
  float* data;
  size_t stride;
};

// The Euclidean lengths that blocks of 16-bit integers are scaled to. Their product is below 2^31,
// with room for rounding, so by Cauchy-Schwarz no dot product overflows.
constexpr float kActivationLength = 32700;
constexpr float kWeightLength = 65400;
enum class Scaling { activation, weight, byte_weight };

// A panel is kLanes rows of a weight matrix, and a band is four panels: [slot][kBandOutputs]. So a
// product reads one stream, which runs on into the next band.
constexpr int kBandOutputs = 4 * kLanes;
struct Band {
  const uint32_t* words;
  int panels;  // that are in use
  int slots;
  int inputs;  // padded
  Packing packing;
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
  // both f16, start at pages[i] + offset. integer_attention.hpp has the other layout. A page that
  // no token sees is never touched.
  uint16_t* const* pages;
  size_t offset;
  Rows out;        // [tokens * group][value_size]
  float* scratch;  // [tokens * group][kAttentionRowScratch + padded value_size]
};

// One token's key and value, for a head's block of a page in integers. Their padding must be zero.
struct IntegerToken {
  const float* key;
  const float* value;
  int key_size;  // no more than kBlock
  int value_size;
  int position;
  uint16_t* block;
  float* scratch;  // [the greater padded size]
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
  // `in` is [rows][slots], the packing's operand, and `out` is [rows][weights.panels * kLanes].
  void (*matmul)(Rows in, int rows, Band weights, Rows out);
  void (*attend)(const AttentionTask& task);
  // Each row needs kLanes more floats of scratch. Keys and values must be of one size.
  void (*attend_in_integers)(const AttentionTask& task);
  void (*append_integers)(const IntegerToken& token);
  void (*wipe_integers)(const IntegerToken& token);
  void (*delta_rule)(const DeltaRuleTask& task);
  // For these three, the padding of `in` must be zero, or have been before a rotation.
  void (*rotate)(const float* in, int count, float* out);
  void (*to_operand)(const float* in, int count, Operand operand, float* slots);
  void (*to_fixed_point)(const float* in, int count, Scaling scaling, float* slots);
  // For each of the kLanes bases, the squared error of the values on the grid of 16 codes.
  void (*grid_errors)(const float* values, int count, int step, float* errors);
  void (*to_f16)(const float* in, int count, uint16_t* out);
  // Rounds in place to 13 significant bits, whose product with an f16 is exact in a float.
  void (*shorten)(float* values, int count);
  void (*rms_norm)(const float* in, const float* norm_weight, int count, float epsilon, float* out);
  // sums += values * multiplier, for exactly `count`.
  void (*add_multiple)(const float* values, float multiplier, int count, float* sums);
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
