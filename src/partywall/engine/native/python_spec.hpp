// Copies a declaration out of Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include "spec.hpp"

namespace partywall {

inline Spec spec_from(nanobind::handle value) {
  namespace nb = nanobind;
  Spec spec;
  if (value.is_none()) {
    spec.is_none = true;
  } else if (nb::isinstance<nb::str>(value)) {
    spec.text = nb::cast<std::string>(value);
  } else if (nb::isinstance<nb::tuple>(value)) {
    for (const nb::handle item : value) spec.items.push_back(spec_from(item));
  } else if (nb::hasattr(value, "__dataclass_fields__")) {
    spec.text = nb::cast<std::string>(value.type().attr("__name__"));
    for (const nb::handle name : value.attr("__dataclass_fields__")) {
      spec.names.push_back(nb::cast<std::string>(name));
      spec.items.push_back(spec_from(value.attr(name)));
    }
  } else {
    spec.number = nb::cast<double>(value);
  }
  return spec;
}

}  // namespace partywall
