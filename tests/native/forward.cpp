// The engine without Python, for emulators and sanitizers: forward KERNELS THREADS < job.
// test_other_builds.py writes the job, and compares the results with the extension's.
#include <cstdio>
#include <cstdlib>

#include "encoder/encoder.hpp"
#include "kernels/choose.hpp"
#include "model.hpp"
#include "sampling.hpp"
#ifdef __x86_64__
#include "vnni.hpp"
#endif

using namespace partywall;

namespace {

template <class Value>
std::vector<Value> read(size_t count) {
  std::vector<Value> values(count);
  if (std::fread(values.data(), sizeof(Value), count, stdin) != count) std::exit(2);
  return values;
}

int read_int() { return read<int32_t>(1)[0]; }

template <class Value>
void write(const Value* values, size_t count) {
  std::fwrite(values, sizeof(Value), count, stdout);
}

std::string read_name() {
  const auto letters = read<char>(read_int());
  return {letters.begin(), letters.end()};
}

Spec read_spec() {
  // Braces evaluate from left to right.
  Spec spec{read_int() != 0, read<double>(1)[0], read_name()};
  for (int count = read_int(); count > 0; count--) {
    spec.names.push_back(read_name());
    spec.items.push_back(read_spec());
  }
  return spec;
}

void read_weights(Weights& weights) {
  for (std::string tensor; !(tensor = read_name()).empty();) {
    const int first_row = read_int();
    const int rows = read_int();
    const int columns = read_int();
    const size_t count = size_t(rows) * columns;
    if (const bool is_quantised = read_int(); !is_quantised) {
      weights.load(tensor, first_row, read<float>(count).data(), rows, columns);
      continue;
    }
    const auto codes = read<int8_t>(count);
    const auto scales = read<float>(count / kLanes);
    const auto offsets = read<float>(count / kLanes);
    weights.load(tensor, first_row, {codes.data(), scales.data(), offsets.data()}, rows, columns);
  }
}

void run_encoder(const Kernels& kernels, ThreadPool& threads, const Spec& packings) {
  Encoder encoder(encoder_from(read_spec()), kernels, packings);
  read_weights(encoder.weights());

  const EncoderBatch batch{read<int32_t>(read_int()), read<int32_t>(read_int()),
                           read<int32_t>(read_int())};
  std::vector<float> scratch(encoder.scratch_size(int(batch.tokens.size()), threads.size()));
  std::vector<float> out(batch.lengths.size() * encoder.dimensions());
  encoder.run(threads, batch, Pooling::mean, scratch, out);
  write(out.data(), out.size());
  const double score = relevance(out[0]);
  write(&score, 1);
  normalize(out);
  write(out.data(), out.size());
}

void run_decoder(const Kernels& kernels, ThreadPool& threads, const Spec& packings) {
  const size_t f16_per_page = read_int();
  Model model(read_spec(), f16_per_page, kernels, packings);
  read_weights(model.weights());

  const size_t parts = 1 + model.side_layout().pages;
  const size_t pages = read_int() * parts;
  const size_t vocabulary = model.vocabulary();
  const uint64_t owner = 2;
  std::vector<uint16_t> data(pages * model.f16_per_page(), 0x7e00);
  std::vector<uint64_t> owners(pages, owner);
  std::vector<uint64_t> incarnations(pages);
  std::vector<int32_t> written(pages);
  const PageTable table{pages,         model.f16_per_page(), data.data(),
                        owners.data(), incarnations.data(),  written.data()};

  for (int start = 0, count; (count = read_int()) > 0; start += count) {
    const int rows = count % 2 ? count : count / 2;  // the others leave the last layer early
    Segment segment{owner, {}, {}, {}, start, read<int32_t>(count), rows};
    for (int index = 0; index * kLanes < start + count; index++) {
      segment.pages.push_back(index * parts);
      segment.incarnations.push_back(0);
      for (size_t part = 1; part < parts; part++) {
        segment.side_pages[index].push_back({index * parts + part, 0});
      }
    }
    std::vector<float> scratch(model.scratch_size(count, threads.size()));
    std::vector<float> logits(rows * vocabulary);
    model.step(threads, table, {segment}, scratch, logits);
    write(logits.data(), logits.size());

    const auto last = std::span<const float>(logits).last(vocabulary);
    const double partition = log_partition(model.kernels, last);
    const int32_t token = pick_token(model.kernels, last, {0.8f, 50, 0.9, 0.01}, uint64_t(5) << 61);
    write(&partition, 1);
    write(&token, 1);
  }
}

// Runs pairs of one-token sequences, and writes how many words of weights each step read.
void count_weights_read(const Kernels& kernels, ThreadPool& threads, const Spec& packings) {
  static std::atomic<int32_t> words;
  static const auto matmul = kernels.matmul;
  Kernels counting = kernels;
  counting.matmul = [](Rows in, int rows, Band weights, Rows out) {
    words += weights.panels * weights.slots;
    matmul(in, rows, weights, out);
  };
  const size_t f16_per_page = read_int();
  Model model(read_spec(), f16_per_page, counting, packings);
  read_weights(model.weights());

  for (int pairs = read_int(); pairs > 0; pairs--) {
    const uint64_t owners[] = {2, uint64_t(read_int())};
    const uint64_t incarnations[2] = {};
    int32_t written[2] = {};
    std::vector<uint16_t> data(2 * f16_per_page);
    std::vector<Segment> segments;
    for (const int page : {0, 1})
      segments.push_back({owners[page], {page}, {0}, {}, 0, {read_int()}, 1});
    std::vector<float> scratch(model.scratch_size(2, threads.size()));
    std::vector<float> logits(2 * model.vocabulary());
    model.step(threads, {2, f16_per_page, data.data(), owners, incarnations, written}, segments,
               scratch, logits);
    const int32_t count = words.exchange(0);
    write(&count, 1);
  }
}

const Kernels& kernels_for(const std::string& name) {
#ifdef __x86_64__
  if (name.ends_with("-vnni")) return vnni::emulated(name);
#endif
  return kernels_named(name);
}

}  // namespace

int main(int, char** arguments) {
  ThreadPool threads(std::atoi(arguments[2]));
  const std::string job = read_name();
  const auto run = job == "encoder"   ? run_encoder
                   : job == "decoder" ? run_decoder
                                      : count_weights_read;
  run(kernels_for(arguments[1]), threads, read_spec());
}
