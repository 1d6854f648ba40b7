// The engine without Python, for emulators and sanitizers: forward KERNELS THREADS WEIGHTS < job.
// test_other_builds.py writes the job, and compares the results with the extension's.
#include <cstdio>
#include <cstdlib>

#include "kernels/choose.hpp"
#include "sampling.hpp"
#include "step.hpp"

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

Shape read_shape() {
  const auto n = read<int32_t>(10);
  const float epsilon = read<float>(1)[0];
  return {n[0], n[1],      n[2],      n[3],      n[4],    n[5],
          n[6], n[7] != 0, n[8] != 0, n[9] != 0, epsilon, read<double>(n[5] / 2)};
}

void read_weights(Model& model) {
  for (int tensor; (tensor = read_int()) >= 0;) {
    const auto n = read<int32_t>(4);
    model.load(Tensor(tensor), n[0], n[1], read<float>(size_t(n[2]) * n[3]).data(), n[2], n[3]);
  }
}

}  // namespace

int main(int, char** arguments) {
  Model model(read_shape(), kernels_named(arguments[1]), arguments[3] == std::string("q8"));
  read_weights(model);
  Workers workers(std::atoi(arguments[2]));

  const size_t pages = read_int(), halves = model.shape.halves_per_page();
  const size_t vocabulary = model.shape.vocabulary;
  const uint64_t owner = 2;
  std::vector<uint16_t> data(pages * halves, 0x7e00);
  std::vector<uint64_t> owners(pages, owner), generations(pages);
  std::vector<int32_t> written(pages);
  const PageTable table{pages,         halves, data.data(), owners.data(), generations.data(),
                        written.data()};

  for (int start = 0, count; (count = read_int()) > 0; start += count) {
    const int rows = count % 2 ? count : count / 2;  // the others leave the last layer early
    Segment segment{owner, {}, {}, start, read<int32_t>(count), rows};
    for (int page = 0; page * kLanes < start + count; page++) {
      segment.pages.push_back(page);
      segment.generations.push_back(0);
    }
    std::vector<float> scratch(scratch_size(model, workers, count)), logits(rows * vocabulary);
    run_step(model, workers, table, {segment}, scratch, logits);
    write(logits.data(), logits.size());

    const auto last = std::span<const float>(logits).last(vocabulary);
    const double partition = log_partition(model.kernels, last);
    const int32_t token = pick_token(model.kernels, last, {0.8f, 50, 0.9, 0.01}, uint64_t(5) << 61);
    write(&partition, 1);
    write(&token, 1);
  }
}
