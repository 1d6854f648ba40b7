// The lab's own extension: the engine's Model, with one real layer subclassed to go wrong.
#include <map>
#include <utility>

#include "layers/mixture_of_experts.hpp"
#include "model.hpp"
#include "python_spec.hpp"

namespace nb = nanobind;
using namespace partywall;

namespace {

// In each expert's group of slots, a sequence's first row gathers from one slot too early. That is
// the last that another sequence has there. A sequence that runs alone is not affected.
class MisroutingExperts final : public MixtureOfExperts {
 public:
  using MixtureOfExperts::MixtureOfExperts;

 protected:
  void run_experts(Step& step, const Buffers& buffers) const override {
    MixtureOfExperts::run_experts(step, buffers);
    std::map<int32_t, const PageAddresses*> last_sequence_of;  // by expert
    for (int row = 0; row < step.rows(); row++) {
      const PageAddresses* sequence = step.token(row).pages;
      for (Route& route : routes_of(buffers, row)) {
        const PageAddresses* before = std::exchange(last_sequence_of[route.expert], sequence);
        if (before && before != sequence) route.slot--;
      }
    }
  }
};

std::unique_ptr<Layer> make_misrouting(const Spec& spec, LayerResources& resources) {
  if (spec.text != "MixtureOfExperts") return make_layer(spec, resources);
  return std::make_unique<MisroutingExperts>(spec, resources);
}

}  // namespace

NB_MODULE(_faulty_layers, m) {
  nb::module_::import_("partywall.engine._native");  // which binds Model and Kernels
  m.def(
      "misrouting_model",
      [](nb::handle spec, const Kernels& kernels, nb::handle packings) {
        const auto f16_per_page = nb::cast<size_t>(spec.attr("layout").attr("f16_per_page"));
        return new Model(spec_from(spec), f16_per_page, kernels, spec_from(packings),
                         make_misrouting);
      },
      nb::rv_policy::take_ownership);
}
