// The Python face of the arithmetic. _native.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>

#include "kernels/choose.hpp"
#include "sampling.hpp"
#include "step.hpp"

namespace nb = nanobind;
using namespace nb::literals;
using namespace partywall;

namespace {

template <class Element, int Dimensions>
using Array = nb::ndarray<Element, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Logits = Array<const float, 1>;

std::span<const float> finite(const Logits& logits) {
  const std::span<const float> row(logits.data(), logits.size());
  int others = row.empty();
  for (const float logit : row) others += !std::isfinite(logit);
  if (others > 0) throw std::invalid_argument("the logits are not finite");
  return row;
}

void step(const Model& model, Workers& workers, Array<uint16_t, 2> data,
          Array<const uint64_t, 1> owners, Array<const uint64_t, 1> generations,
          Array<int32_t, 1> written, const std::vector<Segment>& segments, Array<float, 1> scratch,
          Array<float, 2> logits) {
  const PageTable table{
      std::min({data.shape(0), owners.size(), generations.size(), written.size()}),
      data.shape(1),
      data.data(),
      owners.data(),
      generations.data(),
      written.data()};
  const nb::gil_scoped_release released;
  run_step(model, workers, table, segments, {scratch.data(), scratch.size()},
           {logits.data(), logits.size()});
}

}  // namespace

NB_MODULE(_native, m) {
  // Daemon threads may still hold objects when the interpreter exits.
  nb::set_leak_warnings(false);
  m.attr("ARITHMETIC_VERSION") = kArithmeticVersion;
  m.attr("PAGE_TOKENS") = kLanes;
  m.attr("PUBLIC_OWNER") = kPublicOwner;
  nb::exception<Violation>(m, "Violation");

  nb::class_<Kernels>(m, "Kernels")
      .def_prop_ro("name", [](const Kernels& kernels) { return kernels.name; })
      .def(
          "pick_token",
          [](const Kernels& kernels, Logits logits, float temperature, int top_k, double top_p,
             double min_p, uint64_t draw) {
            return pick_token(kernels, finite(logits), {temperature, top_k, top_p, min_p}, draw);
          },
          "logits"_a, "temperature"_a, "top_k"_a, "top_p"_a, "min_p"_a, "draw"_a)
      .def("log_partition", [](const Kernels& kernels, Logits logits) {
        return log_partition(kernels, finite(logits));
      });
  m.def("supported_kernels", supported_kernels, nb::rv_policy::reference);
  m.def("best_tokens",
        [](Logits logits, size_t count) { return best_tokens(finite(logits), count); });

  nb::class_<Shape>(m, "Shape")
      .def(nb::init<int, int, int, int, int, int, int, bool, bool, bool, float,
                    std::vector<double>>(),
           "layers"_a, "hidden"_a, "intermediate"_a, "heads"_a, "kv_heads"_a, "head_size"_a,
           "vocabulary"_a, "tied"_a, "biased"_a, "normed_heads"_a, "epsilon"_a, "turns"_a)
      .def_prop_ro("halves_per_page", &Shape::halves_per_page);

  nb::enum_<Tensor>(m, "Tensor")
      .value("EMBEDDING", Tensor::embedding)
      .value("ATTENTION_GAIN", Tensor::attention_gain)
      .value("QUERY", Tensor::query)
      .value("KEY", Tensor::key)
      .value("VALUE", Tensor::value)
      .value("ATTENTION_OUT", Tensor::attention_out)
      .value("MLP_GAIN", Tensor::mlp_gain)
      .value("GATE", Tensor::gate)
      .value("UP", Tensor::up)
      .value("DOWN", Tensor::down)
      .value("FINAL_GAIN", Tensor::final_gain)
      .value("OUTPUT", Tensor::output)
      .value("QUERY_BIAS", Tensor::query_bias)
      .value("KEY_BIAS", Tensor::key_bias)
      .value("VALUE_BIAS", Tensor::value_bias)
      .value("QUERY_GAIN", Tensor::query_gain)
      .value("KEY_GAIN", Tensor::key_gain);

  nb::class_<Model>(m, "Model")
      .def(nb::init<Shape, const Kernels&, bool>())
      .def("load",
           [](Model& model, Tensor tensor, int layer, int first_row, Array<const float, 2> values) {
             const nb::gil_scoped_release released;
             model.load(tensor, layer, first_row, values.data(), int(values.shape(0)),
                        int(values.shape(1)));
           });

  nb::class_<Workers>(m, "Workers").def(nb::init<int>());

  nb::class_<Segment>(m, "Segment")
      .def(nb::init<uint64_t, std::vector<int64_t>, std::vector<uint64_t>, int,
                    std::vector<int32_t>, int>(),
           "owner"_a, "pages"_a, "generations"_a, "start"_a, "tokens"_a, "logit_rows"_a);

  m.def("scratch_size", scratch_size);
  // Without noconvert, a wrongly typed array would be copied, and the writes to it lost.
  m.def("step", step, "model"_a, "workers"_a, "data"_a.noconvert(), "owners"_a.noconvert(),
        "generations"_a.noconvert(), "written"_a.noconvert(), "segments"_a, "scratch"_a.noconvert(),
        "logits"_a.noconvert());
}
