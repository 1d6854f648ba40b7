// A model's declaration, as Python made it. The dataclasses of engine/spec.py, engine/layers.py
// and engine/parameters.py say what each field means.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace partywall {

// Throws std::invalid_argument unless the condition holds.
inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

// One Python value: None, a number, a string, a tuple or a dataclass.
struct Spec {
  bool is_none = false;
  double number = 0;
  std::string text = {};                // a string, or the name of a dataclass
  std::vector<Spec> items = {};         // a tuple's, or a dataclass's fields
  std::vector<std::string> names = {};  // of those fields

  const Spec& operator[](std::string_view field) const;
  explicit operator bool() const { return !is_none; }
  bool flag() const { return number != 0; }
  int integer() const { return int(number); }
  float real() const { return float(number); }
};

// A name is that of a module, whose tensors are NAME.weight and perhaps NAME.bias.
struct LinearSpec {
  LinearSpec(const Spec& spec);

  std::string name;
  int inputs;
  int outputs;
  bool bias;
};

struct NormSpec {
  NormSpec(const Spec& spec);

  std::string name;
  int size;
  float epsilon;
};

}  // namespace partywall
