#include "spec.hpp"

#include <algorithm>

namespace partywall {

const Spec& Spec::operator[](std::string_view field) const {
  const auto found = std::ranges::find(names, field);
  require(found != names.end(), "a declaration lacks one of its fields");
  return items[found - names.begin()];
}

LinearSpec::LinearSpec(const Spec& spec)
    : name(spec["name"].text),
      inputs(spec["inputs"].integer()),
      outputs(spec["outputs"].integer()),
      bias(spec["bias"].flag()) {}

NormSpec::NormSpec(const Spec& spec)
    : name(spec["name"].text), size(spec["size"].integer()), epsilon(spec["epsilon"].real()) {}

}  // namespace partywall
