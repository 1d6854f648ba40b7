// The Python face of the arithmetic. _native.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>

#include "encoder/encoder.hpp"
#include "kernels/choose.hpp"
#include "model.hpp"
#include "python_spec.hpp"
#include "sampling.hpp"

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

template <class Network>
void load(Network& network, const std::string& tensor, int first_row,
          Array<const float, 2> values) {
  const nb::gil_scoped_release released;
  network.weights().load(tensor, first_row, values.data(), int(values.shape(0)),
                         int(values.shape(1)));
}

void load_quantised(Model& model, const std::string& tensor, int first_row,
                    Array<const int8_t, 2> codes, Array<const float, 2> scales,
                    Array<const float, 2> offsets) {
  require(scales.size() * kLanes == codes.size() && offsets.size() == scales.size(),
          "its shape is wrong");
  const nb::gil_scoped_release released;
  model.weights().load(tensor, first_row, {codes.data(), scales.data(), offsets.data()},
                       int(codes.shape(0)), int(codes.shape(1)));
}

auto packed(Model& model) {
  const std::span<std::byte> bytes = model.weights().packed();
  return nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(bytes.data(), {bytes.size()});
}

void encode(const Encoder& encoder, ThreadPool& threads, std::vector<int32_t> lengths,
            std::vector<int32_t> tokens, std::vector<int32_t> types, const std::string& pooling,
            Array<float, 1> scratch, Array<float, 2> out) {
  const nb::gil_scoped_release released;
  encoder.run(threads, {std::move(lengths), std::move(tokens), std::move(types)},
              pooling_named(pooling), {scratch.data(), scratch.size()}, {out.data(), out.size()});
}

// The arrays of a PageMemory. A wrongly typed one is refused: it would be copied, and writes lost.
PageTable table_of(nb::handle memory) {
  const auto data = nb::cast<Array<uint16_t, 2>>(memory.attr("data"), false);
  const auto owners = nb::cast<Array<const uint64_t, 1>>(memory.attr("owners"), false);
  const auto incarnations = nb::cast<Array<const uint64_t, 1>>(memory.attr("incarnations"), false);
  const auto written = nb::cast<Array<int32_t, 1>>(memory.attr("written"), false);
  return {std::min({data.shape(0), owners.size(), incarnations.size(), written.size()}),
          data.shape(1),
          data.data(),
          owners.data(),
          incarnations.data(),
          written.data()};
}

void roll_back(const Model& model, nb::handle memory, const Segment& segment) {
  model.roll_back(table_of(memory), {segment});
}

void step(const Model& model, ThreadPool& threads, nb::handle memory,
          const std::vector<Segment>& segments, Array<float, 1> scratch, Array<float, 2> logits) {
  const PageTable table = table_of(memory);
  const nb::gil_scoped_release released;
  model.step(threads, table, segments, {scratch.data(), scratch.size()},
             {logits.data(), logits.size()});
}

}  // namespace

NB_MODULE(_native, m) {
  // Daemon threads may still hold objects when the interpreter exits.
  nb::set_leak_warnings(false);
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

  m.def("packed_row_bytes", [](nb::handle packing, int inputs) {
    return sizeof(uint32_t) * packed_slots(packing_from(spec_from(packing)), inputs);
  });

  nb::class_<ThreadPool>(m, "ThreadPool").def(nb::init<int>());

  nb::class_<Segment>(m, "Segment")
      .def(nb::init<uint64_t, std::vector<int64_t>, std::vector<uint64_t>,
                    std::map<size_t, std::vector<PageClaim>>, int, std::vector<int32_t>, int>(),
           "owner"_a, "pages"_a, "incarnations"_a, "side_pages"_a, "start"_a, "tokens"_a,
           "logit_rows"_a);

  nb::class_<Model>(m, "Model")
      .def("__init__",
           [](Model* model, nb::handle spec, const Kernels& kernels, nb::handle packings) {
             const auto f16_per_page = nb::cast<size_t>(spec.attr("layout").attr("f16_per_page"));
             new (model) Model(spec_from(spec), f16_per_page, kernels, spec_from(packings));
           })
      .def("load", load<Model>)
      .def("load_quantised", load_quantised)
      .def("packed", packed, nb::rv_policy::reference_internal)
      .def("scratch_size", &Model::scratch_size)
      .def("roll_back", roll_back)
      // Without noconvert, a wrongly typed array would be copied, and the writes to it lost.
      .def("step", step, "threads"_a, "memory"_a, "segments"_a, "scratch"_a.noconvert(),
           "logits"_a.noconvert());

  nb::class_<Encoder>(m, "Encoder")
      .def("__init__",
           [](Encoder* encoder, nb::handle spec, const Kernels& kernels, nb::handle packings) {
             new (encoder) Encoder(encoder_from(spec_from(spec)), kernels, spec_from(packings));
           })
      .def("load", load<Encoder>)
      .def("scratch_size", &Encoder::scratch_size)
      .def("run", encode, "threads"_a, "lengths"_a, "tokens"_a, "types"_a, "pooling"_a,
           "scratch"_a.noconvert(), "out"_a.noconvert());
  m.def(
      "normalize", [](Array<float, 1> vector) { normalize({vector.data(), vector.size()}); },
      "vector"_a.noconvert());
  m.def("relevance", relevance);
}
