// Turns Python's arrays into NDArrays that share their memory, and back. The package makes an
// Arrays for each array argument, with the GIL held; the bindings in clients.cc then use it without
// the GIL.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "foreign.h"
#include "interpreter.h"
#include "kvstore/ndarray.h"

namespace kvstore::python {

// Another library's array on a GPU, where our work on it may still be queued when a call ends.
struct GpuLoan {
  NDArray array;
  // Whether the user has said in which stream they work on the array.
  bool stream_is_known = false;

  // Makes the user's next use follow our work: through their stream if it is known, or by waiting.
  void HandBack() const;
};

// One argument's arrays. They share the user's memory, and keep it alive: all of it, for as long
// as any of them is in use.
class Arrays {
 public:
  enum class Use { kSource, kTarget, kIds };

  // `given` is an array, or a list or tuple of them.
  Arrays(nb::handle given, Use use);
  Arrays(const Arrays&) = delete;
  Arrays& operator=(const Arrays&) = delete;
  // Lets go of the user's objects at once, unless a transfer has them.
  ~Arrays();

  const std::vector<NDArray>& all() const { return all_; }
  const NDArray& only() const { return all_.at(0); }
  const std::vector<GpuLoan>& on_gpus() const { return on_gpus_; }
  void HandBack() const;

 private:
  struct Owners;
  // The stream in which the user works on a GPU's arrays, if they have named one.
  using NamedStream = std::optional<std::uintptr_t>;
  struct OrderedGpu {
    Device device;
    NamedStream stream;
  };

  void Add(nb::handle value);
  // These two return false, and add nothing, unless the array can be used as it is.
  bool AddNumPy(nb::handle value);
  bool AddTorch(TorchExport tensor);
  NamedStream AddThroughPython(nb::handle value);
  void Wrap(const nb::dlpack::dltensor& view, DType dtype, Device device, NamedStream stream);

  const Use use_;
  std::shared_ptr<Owners> owners_;
  TorchExporter torch_;
  // A GPU on which our stream already follows PyTorch's current one.
  std::optional<OrderedGpu> ordered_for_torch_;
  std::vector<NDArray> all_;
  std::vector<GpuLoan> on_gpus_;
};

DType DTypeNamed(const std::string& name);
nb::tuple ToTuple(const Shape& shape);

// Shares the elements of a CPU array. bfloat16 comes as uint16.
nb::object ToNumPy(NDArray array);

}  // namespace kvstore::python
