// Causal grouped-query attention with RoPE. Its state is each token's keys and values, which it
// appends to the sequence's pages before it attends to them. With a window, those are side pages.
#include <cmath>

#include "layers/kv_cache.hpp"
#include "layers/rope.hpp"

namespace partywall {
namespace {

HeadShape shape_of(const Spec& spec) {
  const int size = spec["head_size"].integer();
  require(size > 0, "a head is empty");
  const int heads = LinearSpec(spec["o_proj"]).inputs / size;
  return {heads, size, size, spec["window"] ? spec["window"].integer() : kNoWindow,
          spec["in_integers"].flag()};
}

const Matrix& add_projections(const Spec& spec, Weights& weights) {
  if (spec["borrows_cache"].flag()) return weights.add_stacked({spec["q_proj"]});
  if (!spec["v_proj"]) return weights.add_stacked({spec["q_proj"], spec["k_proj"]});
  return weights.add_stacked({spec["q_proj"], spec["k_proj"], spec["v_proj"]});
}

std::vector<StatePlace> claim_cache(const Spec& spec, HeadShape shape, LayerResources& resources) {
  const LinearSpec keys = spec["k_proj"];
  // The shape is part of the name, so that a borrower reads only what its lender wrote.
  const std::string name = keys.name + " " + std::to_string(shape.f16_per_block()) + " " +
                           std::to_string(shape.key_size) + " " + std::to_string(shape.window);
  std::vector<StatePlace>& places = resources.caches[name];
  if (spec["borrows_cache"].flag()) return places;
  for (int head = 0; head < keys.outputs / shape.key_size; head++) {
    const size_t block = shape.f16_per_block();
    places.push_back(spec["window"] ? resources.claim_side_state(block, shape.window - 1, false)
                                    : resources.claim_state(block));
  }
  return places;
}

class PagedAttention final : public Layer {
 public:
  PagedAttention(const Spec& spec, LayerResources& resources)
      : shape_(shape_of(spec)),
        head_size_(shape_.key_size),
        gated_(spec["gated"].flag()),
        appends_(!spec["borrows_cache"].flag()),
        values_are_keys_(!spec["v_proj"]),
        scale_(spec["scale"] ? spec["scale"].real() : 1.0f / std::sqrt(float(head_size_))),
        norm_(resources.weights.add_norm(spec["norm"])),
        q_norm_(resources.weights.add_optional_norm(spec["q_norm"])),
        k_norm_(resources.weights.add_optional_norm(spec["k_norm"])),
        v_norm_(resources.weights.add_optional_norm(spec["v_norm"])),
        qkv_(add_projections(spec, resources.weights)),
        out_(resources.weights.add_stacked({spec["o_proj"]})),
        rope_(spec["rope"], head_size_, resources),
        cache_(shape_, claim_cache(spec, shape_, resources)),
        output_(spec, resources) {
    resources.require_hidden({norm_.size, qkv_.inputs, out_.outputs});
    const int kv_heads = appends_ ? cache_.kv_heads() * (values_are_keys_ ? 1 : 2) : 0;
    require(qkv_.outputs == (first_key_head() + kv_heads) * head_size_ &&
                out_.inputs == shape_.heads * head_size_,
            "an attention layer's projections do not fit its heads");
    for (const auto& norm : {q_norm_, k_norm_, v_norm_}) {
      require(!norm || norm->size == head_size_, "a norm does not fit a head");
    }
  }

  void measure(Arena& arena, int rows, int threads) const override {
    take_buffers(arena, rows, threads);
  }

  void run(Step& step, Arena arena, bool is_last_with_state) const override {
    const Buffers buffers = take_buffers(arena, step.rows(), step.threads.size());
    step.rms_norm(norm_, qkv_);
    step.linear_into(qkv_, buffers.projected);
    step.for_each_row([&](int row, int thread) {
      prepare_queries(step, buffers, row, thread);
      if (appends_) append_to_pages(step, buffers, row, thread);
    });
    cache_.attend(step, buffers.cache, is_last_with_state);
    if (gated_) {
      step.for_each_row([&](int row, int thread) {
        const bool wanted = !is_last_with_state || step.token(row).wants_logits;
        if (wanted) gate_outputs(step, buffers, row, thread);
      });
    }
    if (is_last_with_state) step.keep_only_logit_rows(buffers.cache.attended);
    output_.add_product(step, buffers.cache.attended, out_, buffers.result);
  }

  void wipe(const Kernels& kernels, const BatchRow& token) const override {
    cache_.wipe(kernels, token);
  }

 private:
  struct Buffers {
    Rows projected;  // [row][head][head_size]: queries with their gates, then keys, then values
    Rows head;       // [thread][head_size]
    KvCache::Buffers cache;
    Rows result;
  };

  Buffers take_buffers(Arena& arena, int rows, int threads) const {
    return {arena.take(rows, qkv_.outputs), arena.take(threads, head_size_),
            cache_.take_buffers(arena, rows, threads), output_.take_buffer(arena, rows)};
  }

  int first_key_head() const { return gated_ ? 2 * shape_.heads : shape_.heads; }

  float* projected_head(const Buffers& buffers, int row, int head) const {
    return row_of(buffers.projected, row) + head * head_size_;
  }

  void prepare_queries(const Step& step, const Buffers& buffers, int row, int thread) const {
    for (int head = 0; head < shape_.heads; head++) {
      float* projected = projected_head(buffers, row, gated_ ? 2 * head : head);
      if (q_norm_) step.rms_norm_in_place(*q_norm_, projected, thread);
      rope_.apply(step, row, projected, scale_, cache_.query(step, buffers.cache, row, head));
    }
    // Apart, since a wide load stalls on the narrow stores just before it.
    for (int head = 0; head < shape_.heads; head++) {
      cache_.finish_query(step, cache_.query(step, buffers.cache, row, head));
    }
  }

  void append_to_pages(const Step& step, const Buffers& buffers, int row, int thread) const {
    float* value = row_of(buffers.head, thread);
    float* rotated = cache_.key(buffers.cache, thread);
    for (int kv_head = 0; kv_head < cache_.kv_heads(); kv_head++) {
      float* key = projected_head(buffers, row, first_key_head() + kv_head);
      std::copy_n(values_are_keys_ ? key : key + cache_.kv_heads() * head_size_, head_size_, value);
      if (k_norm_) step.rms_norm_in_place(*k_norm_, key, thread);
      if (v_norm_) step.rms_norm_in_place(*v_norm_, value, thread);
      rope_.apply(step, row, key, 1.0f, rotated);
      cache_.append(step, row, kv_head, rotated, value);
    }
  }

  void gate_outputs(const Step& step, const Buffers& buffers, int row, int thread) const {
    float* gate = row_of(buffers.head, thread);
    float* attended = row_of(buffers.cache.attended, row);
    for (int head = 0; head < shape_.heads; head++, attended += head_size_) {
      std::copy_n(projected_head(buffers, row, 2 * head + 1), head_size_, gate);
      zero_padding(gate, head_size_);
      step.kernels.activate(Activation::sigmoid, gate, head_size_);
      for (int i = 0; i < head_size_; i++) attended[i] *= gate[i];
    }
  }

  const HeadShape shape_;
  const int head_size_;
  const bool gated_;
  const bool appends_;
  const bool values_are_keys_;
  const float scale_;
  const Norm norm_;
  const std::optional<Norm> q_norm_;
  const std::optional<Norm> k_norm_;
  const std::optional<Norm> v_norm_;
  const Matrix& qkv_;
  const Matrix& out_;
  const Rope rope_;
  const KvCache cache_;
  const LayerOutput output_;
};

}  // namespace

std::unique_ptr<Layer> make_attention(const Spec& spec, LayerResources& resources) {
  return std::make_unique<PagedAttention>(spec, resources);
}

}  // namespace partywall
