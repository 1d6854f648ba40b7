// One pass of the model over a batch of segments.
#pragma once

#include <span>

#include "model.hpp"
#include "pages.hpp"
#include "workers.hpp"

namespace partywall {

// Floats of scratch that a step over `rows` tokens needs.
size_t scratch_size(const Model& model, const Workers& workers, int rows);

// Appends each segment's tokens to its pages and writes the wanted logits, [rows][vocabulary], in
// order. Nothing is read from `scratch` that this step has not written. Throws, before it writes
// anything, Violation or std::invalid_argument.
void run_step(const Model& model, Workers& workers, const PageTable& table,
              const std::vector<Segment>& segments, std::span<float> scratch,
              std::span<float> logits);

}  // namespace partywall
