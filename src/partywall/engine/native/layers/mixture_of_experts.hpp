// Rows are grouped by expert, so that each expert's weights are read once in a step. A product
// works row by row, and a row adds up its own experts in its own order of merit. So the grouping,
// which does depend on the batch, changes no bit.
//
// It does change the time, since rows that share experts read fewer weights. So a step for several
// domains always reads as many experts as its rows could need, and gives the idle ones a blank row.
#pragma once

#include "layers/gated_mlp.hpp"
#include "layers/router.hpp"

namespace partywall {

class MixtureOfExperts : public Layer {
 public:
  MixtureOfExperts(const Spec& spec, LayerResources& resources);

  void measure(Arena& arena, int rows, int threads) const override;
  void run(Step& step, Arena arena, bool) const override;

 protected:
  struct Buffers {
    Router::Buffers routing;
    int32_t* ends;      // [expert], of its slots
    Product* products;  // [expert that has rows]
    Rows operands;      // [slot][slots of fixed point]
    Rows gated;         // [slot][intermediate]
    Rows outputs;       // [slot][hidden]
    Rows shared;        // [row][hidden]
    Rows shared_gate;   // [row][1]
    Rows sum;           // [thread][hidden]
  };

  // Leaves each route's output in its slot.
  virtual void run_experts(Step& step, const Buffers& buffers) const;
  std::span<Route> routes_of(const Buffers& buffers, int row) const;

 private:
  Buffers take_buffers(Arena& arena, int rows, int threads) const;
  void group_by_expert(const Step& step, const Buffers& buffers) const;
  template <class MatrixOf>
  std::span<const Product> products(const Buffers& buffers, const MatrixOf& matrix_of) const;
  void add_up(const Step& step, const Buffers& buffers, int row, int thread) const;

  const Norm norm_;
  const Router router_;
  std::vector<Expert> experts_;
  const Activation activation_;
  const std::optional<Norm> routed_norm_;
  std::optional<GatedMlp> shared_;
  const Matrix* shared_gate_ = nullptr;
  const LayerOutput output_;
};

}  // namespace partywall
