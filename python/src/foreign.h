// Reads NumPy's arrays and PyTorch's tensors without running Python code, and without building
// against either library. Arrays calls this with the GIL held. Nothing is refused here: for an
// array that this cannot read, the caller falls back on kvstore._export.

#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <memory>
#include <optional>

namespace kvstore::python {

// Describes an aligned, row-major NumPy array of a built-in type in native byte order. The result
// has no strides, and points into `value`.
std::optional<nanobind::dlpack::dltensor> ViewOfNumPy(nanobind::handle value, bool writable);

// The layout of DLPack 1's DLManagedTensorVersioned, which Debian's header predates.
struct ManagedTensor {
  struct Deleter {
    void operator()(ManagedTensor* self) const {
      if (self->deleter != nullptr) self->deleter(self);
    }
  };

  std::uint32_t major_version;
  std::uint32_t minor_version;
  void* context;
  void (*deleter)(ManagedTensor*);
  std::uint64_t flags;
  nanobind::dlpack::dltensor view;
};

using TorchExport = std::unique_ptr<ManagedTensor, ManagedTensor::Deleter>;

// Exports the PyTorch tensors of one list as their __dlpack__ would, but orders no stream.
class TorchExporter {
 public:
  // Returns null for other objects, for negated views, and wherever __dlpack__ might refuse or be
  // overridden. The caller still has to rule out complex tensors, and a GPU that is not the current
  // one.
  TorchExport Export(nanobind::handle value);

 private:
  bool no_mode_is_active_ = false;
};

void FindNumPy();

}  // namespace kvstore::python
