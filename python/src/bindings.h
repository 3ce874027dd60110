#pragma once

#include <nanobind/nanobind.h>

namespace kvstore {
class Registry;
}

namespace kvstore::python {

void BindArrays(nanobind::module_& module);
void BindKeys(nanobind::module_& module);
void BindRegistry(nanobind::module_& module);
void BindClients(nanobind::module_& module);

// Whether the caller is one of this registry's updaters.
bool InUpdaterOf(const Registry& registry);

}  // namespace kvstore::python
