// Multi-head latent attention, always in its absorbed form, so that prefill and decoding round
// alike. To the cache it is one key-value head: the key is the latent and a rotated part, and the
// value is the latent.
#include "layers/kv_cache.hpp"
#include "layers/rope.hpp"

namespace partywall {
namespace {

// Query heads attend in groups no smaller than this, so that one token gives work to many threads.
constexpr int kLeastGroup = 4;

std::vector<const Matrix*> add_for_each_head(const Spec& heads, Weights& weights) {
  std::vector<const Matrix*> matrices;
  for (const Spec& head : heads.items) {
    matrices.push_back(&weights.add_stacked({head}));
    require(matrices.back()->inputs == matrices[0]->inputs &&
                matrices.back()->outputs == matrices[0]->outputs,
            "heads differ in size");
  }
  require(!matrices.empty(), "an attention layer has no heads");
  return matrices;
}

KvCache claim_cache(HeadShape shape, LayerResources& resources) {
  int groups = std::max(1, shape.heads / kLeastGroup);
  while (shape.heads % groups) groups--;
  return KvCache(shape, std::vector(groups, resources.claim_state(shape.f16_per_block())));
}

class LatentAttention final : public Layer {
 public:
  LatentAttention(const Spec& spec, LayerResources& resources)
      : norm_(resources.weights.add_norm(spec["norm"])),
        kv_norm_(resources.weights.add_norm(spec["kv_a_norm"])),
        q_norm_(resources.weights.add_optional_norm(spec["q_a_norm"])),
        kv_(resources.weights.add_stacked({spec["kv_a_proj"]})),
        q_low_(q_norm_ ? &resources.weights.add_stacked({spec["q_a_proj"]}) : nullptr),
        q_(resources.weights.add_stacked({spec["q_proj"]})),
        into_latent_(add_for_each_head(spec["into_latent"], resources.weights)),
        out_of_latent_(add_for_each_head(spec["out_of_latent"], resources.weights)),
        out_(resources.weights.add_stacked({spec["o_proj"]})),
        heads_(int(into_latent_.size())),
        rank_(kv_norm_.size),
        plain_size_(into_latent_[0]->inputs),
        rotated_size_(kv_.outputs - rank_),
        value_size_(out_of_latent_[0]->outputs),
        scale_(spec["scale"].real()),
        rope_(spec["rope"], rotated_size_, resources),
        cache_(claim_cache({heads_, kv_.outputs, rank_}, resources)),
        output_(spec, resources) {
    resources.require_hidden(
        {norm_.size, kv_.inputs, (q_low_ ? *q_low_ : q_).inputs, out_.outputs});
    require(int(out_of_latent_.size()) == heads_ && into_latent_[0]->outputs == rank_ &&
                out_of_latent_[0]->inputs == rank_ && out_.inputs == heads_ * value_size_ &&
                q_.outputs == heads_ * (plain_size_ + rotated_size_) &&
                (!q_low_ || (q_low_->outputs == q_.inputs && q_norm_->size == q_.inputs)),
            "a latent attention layer's projections do not fit its heads");
  }

  void measure(Arena& arena, int rows, int threads) const override {
    take_buffers(arena, rows, threads);
  }

  void run(Step& step, Arena arena, bool is_last_with_state) const override {
    const Buffers buffers = take_buffers(arena, step.rows(), step.threads.size());
    step.rms_norm(norm_, kv_);
    append_to_pages(step, buffers);
    project_queries(step, buffers);
    absorb_queries(step, buffers);
    cache_.attend(step, buffers.cache, is_last_with_state);
    if (is_last_with_state) step.keep_only_logit_rows(buffers.cache.attended);
    linear_for_each_head(step, buffers, buffers.cache.attended, rank_, out_of_latent_,
                         [&](Strip strip, int head) {
                           std::copy_n(strip.values, strip.columns,
                                       strip.place_in(buffers.heads) + head * value_size_);
                         });
    output_.add_product(step, buffers.heads, out_, buffers.result);
  }

  void wipe(const Kernels& kernels, const BatchRow& token) const override {
    cache_.wipe(kernels, token);
  }

 private:
  struct Buffers {
    Rows narrow;    // [row]: the latent and its rotated part, and later the low-rank query
    Rows heads;     // [row][head]: queries, and later values
    Rows operands;  // [head][row][slots]
    KvCache::Buffers cache;
    Rows result;
  };

  Buffers take_buffers(Arena& arena, int rows, int threads) const {
    return {arena.take(rows, std::max(kv_.outputs, q_.inputs)),
            arena.take(rows, std::max(q_.outputs, out_.inputs)),
            arena.take(heads_ * rows, slots_for(std::max(plain_size_, rank_))),
            cache_.take_buffers(arena, rows, threads), output_.take_buffer(arena, rows)};
  }

  void append_to_pages(Step& step, const Buffers& buffers) const {
    step.linear_into(kv_, buffers.narrow);
    step.for_each_row([&](int row, int thread) {
      float* latent = row_of(buffers.narrow, row);
      step.rms_norm_in_place(kv_norm_, latent, thread);
      float* key = cache_.key(buffers.cache, thread);
      std::copy_n(latent, rank_, key);
      rope_.apply(step, row, latent + rank_, 1.0f, key + rank_);
      cache_.append(step, row, 0, key, latent);
    });
  }

  void project_queries(Step& step, const Buffers& buffers) const {
    step.keep_rms_norm(norm_, q_low_ ? *q_low_ : q_);
    if (q_low_) {
      step.linear_into(*q_low_, buffers.narrow);
      step.for_each_row([&](int row, int thread) {
        step.rms_norm_in_place(*q_norm_, row_of(buffers.narrow, row), thread);
      });
      step.take_input(buffers.narrow, q_);
    }
    step.linear_into(q_, buffers.heads);
  }

  void absorb_queries(Step& step, const Buffers& buffers) const {
    const int size = plain_size_ + rotated_size_;
    linear_for_each_head(
        step, buffers, buffers.heads, size, into_latent_, [&](Strip strip, int head) {
          float* query = cache_.query(step, buffers.cache, strip.row, head) + strip.column;
          for (int i = 0; i < strip.columns; i++) query[i] = strip.values[i] * scale_;
        });
    step.for_each_row([&](int row, int) {
      for (int head = 0; head < heads_; head++) {
        float* query = cache_.query(step, buffers.cache, row, head);
        const float* to_rotate = row_of(buffers.heads, row) + head * size + plain_size_;
        rope_.apply(step, row, to_rotate, scale_, query + rank_);
        cache_.finish_query(step, query);
      }
    });
  }

  // Multiplies the start of each head of `in` by that head's matrix. Calls finish(Strip, head).
  template <class Finish>
  void linear_for_each_head(Step& step, const Buffers& buffers, Rows in, int head_size,
                            const std::vector<const Matrix*>& matrices,
                            const Finish& finish) const {
    const int rows = step.rows();
    step.for_each_row([&](int row, int thread) {
      for (int head = 0; head < heads_; head++) {
        step.to_operand(row_of(in, row) + head * head_size, *matrices[head],
                        row_of(buffers.operands, head * rows + row), thread);
      }
    });
    std::vector<Product> products;
    for (int head = 0; head < heads_; head++) {
      products.push_back({{head * rows, rows}, matrices[head]});
    }
    step.grouped_linear(buffers.operands, products, [&](Strip strip) {
      finish(Strip{strip.values, strip.row % rows, strip.column, strip.columns}, strip.row / rows);
    });
  }

  const Norm norm_;
  const Norm kv_norm_;
  const std::optional<Norm> q_norm_;
  const Matrix& kv_;
  const Matrix* const q_low_;
  const Matrix& q_;
  const std::vector<const Matrix*> into_latent_;
  const std::vector<const Matrix*> out_of_latent_;
  const Matrix& out_;
  const int heads_;
  const int rank_;
  const int plain_size_;  // of a query's head, what is not rotated
  const int rotated_size_;
  const int value_size_;
  const float scale_;
  const Rope rope_;
  const KvCache cache_;
  const LayerOutput output_;
};

}  // namespace

std::unique_ptr<Layer> make_latent_attention(const Spec& spec, LayerResources& resources) {
  return std::make_unique<LatentAttention>(spec, resources);
}

}  // namespace partywall
