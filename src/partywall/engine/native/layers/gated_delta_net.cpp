// Linear attention by the gated delta rule. Its state is in side pages, and is as of the last
// token written to the page that they are beside. A step starts from the state before its first
// token, and leaves a copy beside every page that has side pages, which always include its last.
// At position 0 it starts from zeros, whatever the memory holds.
#include <cmath>

#include "functions.hpp"
#include "layers/layer.hpp"

namespace partywall {
namespace {

constexpr float kLengthEpsilon = 1e-6f;
// Less than this of the state is none of it. Denormal floats are slow, by what a prompt holds.
constexpr double kLeastKept = 0x1p-40;

// One block of recurrent state.
struct RecurrentBlock {
  StatePlace place;
  int floats;

  RecurrentBlock(int floats, LayerResources& resources)
      : place(resources.claim_side_state(2 * size_t(floats), 1, true)), floats(floats) {}

  float* as_of(const BatchRow& token, int position) const {
    return position < 0 ? nullptr : reinterpret_cast<float*>(place.in_page(token, position));
  }

  // Calls advance(rows, state) on each run of a sequence's rows that ends where state is kept.
  template <class Advance>
  void carry_through(const Step& step, RowRange sequence, const Advance& advance) const {
    const BatchRow& start = step.token(sequence.first);
    const float* before = as_of(start, start.position - 1);
    const int end = sequence.first + sequence.count;
    for (int first = sequence.first, row = first; row < end; row++) {
      const int position = step.token(row).position;
      float* state = as_of(start, position);
      if (!state || (row + 1 < end && (position + 1) % kLanes != 0)) continue;
      if (!before) {
        std::fill_n(state, floats, 0.0f);
      } else if (before != state) {
        std::copy_n(before, floats, state);
      }
      advance(RowRange{first, row + 1 - first}, state);
      before = state;
      first = row + 1;
    }
  }
};

class GatedDeltaNet final : public Layer {
 public:
  GatedDeltaNet(const Spec& spec, LayerResources& resources)
      : norm_(resources.weights.add_norm(spec["norm"])),
        head_norm_(resources.weights.add_norm(spec["head_norm"])),
        qkv_(resources.weights.add_stacked({spec["qkv_proj"]})),
        z_(resources.weights.add_stacked({spec["z_proj"]})),
        b_a_(resources.weights.add_stacked({spec["b_proj"], spec["a_proj"]})),
        out_(resources.weights.add_stacked({spec["out_proj"]})),
        key_size_(std::max(1, spec["key_size"].integer())),
        value_size_(head_norm_.size),
        value_heads_(z_.outputs / value_size_),
        key_heads_((qkv_.outputs - z_.outputs) / (2 * key_size_)),
        taps_(spec["conv"]["shape"].items.at(2).integer()),
        // A unit length is a root mean square of 1 / sqrt(size). Queries are scaled by that again.
        q_norm_(resources.weights.add_constant_norm(key_size_, kLengthEpsilon / key_size_,
                                                    1.0f / key_size_)),
        k_norm_(resources.weights.add_constant_norm(key_size_, kLengthEpsilon / key_size_,
                                                    1.0f / std::sqrt(float(key_size_)))),
        conv_(resources.weights.add_transposed(spec["conv"], qkv_.outputs, taps_)),
        a_log_(resources.weights.add_floats(spec["a_log"], value_heads_)),
        dt_bias_(resources.weights.add_floats(spec["dt_bias"], value_heads_)),
        history_((taps_ - 1) * channels(), resources),
        output_(spec, resources) {
    resources.require_hidden({norm_.size, qkv_.inputs, z_.inputs, b_a_.inputs, out_.outputs});
    require(key_heads_ > 0 && value_heads_ % key_heads_ == 0 && b_a_.outputs == 2 * value_heads_ &&
                z_.outputs == value_heads_ * value_size_ && out_.inputs == z_.outputs &&
                qkv_.outputs == 2 * key_heads_ * key_size_ + z_.outputs,
            "a delta net's projections do not fit its heads");
    for (int head = 0; head < value_heads_; head++) {
      memories_.emplace_back(key_size_ * padded(value_size_), resources);
    }
  }

  void measure(Arena& arena, int rows, int) const override { take_buffers(arena, rows); }

  void run(Step& step, Arena arena, bool is_last_with_state) const override {
    const Buffers buffers = take_buffers(arena, step.rows());
    step.rms_norm(norm_, qkv_);
    step.linear_into(qkv_, buffers.projected);
    step.keep_rms_norm(norm_, z_);
    step.linear(z_, [&](Strip strip) {
      step.kernels.activate(Activation::silu, strip.values, strip.columns);
      std::copy_n(strip.values, strip.columns, strip.place_in(buffers.gated));
    });
    step.keep_rms_norm(norm_, b_a_);
    step.linear_into(b_a_, buffers.b_a);

    const std::vector<RowRange> sequences = step.ranges(step.rows());
    std::vector<int> first_row_of;
    for (const RowRange rows : sequences)
      first_row_of.insert(first_row_of.end(), rows.count, rows.first);
    step.for_each_row([&](int row, int thread) {
      convolve(step, buffers, row, first_row_of[row]);
      prepare_heads(step, buffers, row, thread);
    });
    const int blocks = value_heads_ + 1;
    step.threads.run(int(sequences.size()) * blocks, [&](int task, int) {
      if (task % blocks == value_heads_)
        return keep_history(step, buffers, sequences[task / blocks]);
      recur(step, buffers, sequences[task / blocks], task % blocks);
    });
    step.for_each_row([&](int row, int thread) { gate_outputs(step, buffers, row, thread); });

    if (is_last_with_state) step.keep_only_logit_rows(buffers.gated);
    output_.add_product(step, buffers.gated, out_, buffers.result);
  }

 private:
  struct Buffers {
    Rows projected;  // [row][channel]
    Rows convolved;  // [row][channel]: queries, keys and then values
    Rows values;     // [row][value head][padded value_size], and later each head's output
    Rows b_a;        // [row][2][value head]
    Rows gates;      // [row][value head][2]
    Rows gated;      // [row][value head][value_size]: silu(z), and later the layer's heads
    Rows result;
  };

  Buffers take_buffers(Arena& arena, int rows) const {
    return {arena.take(rows, channels()),
            arena.take(rows, channels()),
            arena.take(rows, value_heads_ * padded(value_size_)),
            arena.take(rows, b_a_.outputs),
            arena.take(rows, b_a_.outputs),
            arena.take(rows, z_.outputs),
            output_.take_buffer(arena, rows)};
  }

  int channels() const { return padded(qkv_.outputs); }

  // Each channel mixes its last few inputs, oldest first. Those before the step are its history.
  void convolve(const Step& step, const Buffers& buffers, int row, int first_row) const {
    const BatchRow& start = step.token(first_row);
    const float* history = history_.as_of(start, start.position - 1);
    float* __restrict out = row_of(buffers.convolved, row);
    std::fill_n(out, channels(), 0.0f);
    for (int tap = 0; tap < taps_; tap++) {
      const int age = taps_ - 1 - tap;
      if (age > step.token(row).position) continue;
      const float* in = row - age >= first_row ? row_of(buffers.projected, row - age)
                                               : history + (tap + row - first_row) * channels();
      const float* weights = conv_ + tap * channels();
      for (int i = 0; i < qkv_.outputs; i++) out[i] += in[i] * weights[i];
    }
    step.kernels.activate(Activation::silu, out, channels());
  }

  void keep_history(const Step& step, const Buffers& buffers, RowRange sequence) const {
    history_.carry_through(step, sequence, [&](RowRange rows, float* history) {
      for (int i = 0; i < taps_ - 1; i++) {
        const int row = rows.count - (taps_ - 1) + i;
        const float* in = row >= 0 ? row_of(buffers.projected, rows.first + row)
                                   : history + (i + rows.count) * channels();
        std::copy_n(in, qkv_.outputs, history + i * channels());
      }
    });
  }

  void prepare_heads(const Step& step, const Buffers& buffers, int row, int thread) const {
    float* in = row_of(buffers.convolved, row);
    for (int head = 0; head < 2 * key_heads_; head++, in += key_size_) {
      step.rms_norm_in_place(head < key_heads_ ? q_norm_ : k_norm_, in, thread);
    }
    const float* b = row_of(buffers.b_a, row);
    const float* a = b + value_heads_;
    for (int head = 0; head < value_heads_; head++, in += value_size_) {
      float* value = row_of(buffers.values, row) + head * padded(value_size_);
      std::copy_n(in, value_size_, value);
      zero_padding(value, value_size_);
      const double kept = decay(-growth(a_log_[head]) * softplus(double(a[head]) + dt_bias_[head]));
      float* gates = row_of(buffers.gates, row) + 2 * head;
      gates[0] = kept < kLeastKept ? 0 : float(kept);
      gates[1] = float(sigmoid(b[head]));
    }
  }

  void recur(const Step& step, const Buffers& buffers, RowRange sequence, int head) const {
    const int key_head = head / (value_heads_ / key_heads_);
    memories_[head].carry_through(step, sequence, [&](RowRange rows, float* state) {
      const auto from = [&](Rows all, int column) {
        return Rows{row_of(all, rows.first) + column, all.stride};
      };
      step.kernels.delta_rule({.queries = from(buffers.convolved, key_head * key_size_),
                               .keys = from(buffers.convolved, (key_heads_ + key_head) * key_size_),
                               .gates = from(buffers.gates, 2 * head),
                               .values = from(buffers.values, head * padded(value_size_)),
                               .tokens = rows.count,
                               .key_size = key_size_,
                               .value_size = value_size_,
                               .state = state});
    });
  }

  void gate_outputs(const Step& step, const Buffers& buffers, int row, int thread) const {
    float* gated = row_of(buffers.gated, row);
    for (int head = 0; head < value_heads_; head++, gated += value_size_) {
      float* out = row_of(buffers.values, row) + head * padded(value_size_);
      step.rms_norm_in_place(head_norm_, out, thread);
      for (int i = 0; i < value_size_; i++) gated[i] *= out[i];
    }
  }

  const Norm norm_;
  const Norm head_norm_;
  const Matrix& qkv_;
  const Matrix& z_;
  const Matrix& b_a_;
  const Matrix& out_;
  const int key_size_;
  const int value_size_;
  const int value_heads_;
  const int key_heads_;
  const int taps_;
  const Norm q_norm_;
  const Norm k_norm_;
  const float* const conv_;  // [tap][channel]
  const float* const a_log_;
  const float* const dt_bias_;
  const RecurrentBlock history_;          // [tap - 1][channel], oldest first
  std::vector<RecurrentBlock> memories_;  // [value head]
  const LayerOutput output_;
};

}  // namespace

std::unique_ptr<Layer> make_gated_delta_net(const Spec& spec, LayerResources& resources) {
  return std::make_unique<GatedDeltaNet>(spec, resources);
}

}  // namespace partywall
