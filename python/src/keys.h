#pragma once

#include <vector>

#include "interpreter.h"
#include "kvstore/kvstore.h"

namespace kvstore::python {

// One argument's keys, as C++ strings. The package makes it with the GIL held, and the bindings in
// clients.cc then read it without the GIL.
class Keys {
 public:
  // `given` is a str or an integer, or an iterable of them.
  explicit Keys(nb::handle given);

  const std::vector<Key>& all() const { return all_; }
  // Whether a key was given by itself. Such a key may have an array for each GPU.
  bool is_bare() const { return is_bare_; }

 private:
  std::vector<Key> all_;
  bool is_bare_;
};

}  // namespace kvstore::python
