#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace kvbench {

// The Batch of batch.py, which says what each call does with it. native.py mirrors this struct.
struct Batch {
  std::string Key(std::int64_t index) const { return name + ("." + std::to_string(index)); }
  std::int64_t floats() const { return count * size; }

  const char* name;
  const char* codec;
  const char* checkpoint;
  const char* job_file;
  std::int64_t count;
  std::int64_t size;
  float* values;
  float* outs;
  std::int64_t* ids;
};

// By name. Each returns when its work is done, and throws if that fails.
using Calls = std::map<std::string, std::function<void()>, std::less<>>;

// One rank of a job. Its destructor leaves the job.
class Interface {
 public:
  virtual ~Interface() = default;

  // `batch` and the interface outlive the calls.
  virtual Calls Bind(const Batch& batch) = 0;

  // Each constructor sets these, once it has joined the job.
  int rank = 0;
  int ranks = 0;
};

// Joins the job. Each module defines this. In a server or a scheduler, it serves and then exits.
std::unique_ptr<Interface> OpenInterface();

}  // namespace kvbench
