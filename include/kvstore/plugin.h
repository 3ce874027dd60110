#pragma once

// The C ABI of a plug-in: a shared library that gives updaters to `kvstored --plugin PATH` or to
// Registry::LoadPlugin. It defines kvstore_plugin(), below, and need not link libkvstore. In C++,
// kvstore/plugin_adapter.h fills all this in from a kvstore::Updater.
//
// Within an ABI version, a struct with a struct_size may gain fields at its end, for which zero
// means "as before". Whoever fills one in sets struct_size to its sizeof; nobody reads past it.

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KVSTORE_PLUGIN_ABI_VERSION 1

// The values of KVStoreUpdateArgs::dtype. A key of a half type is seen as float32.
enum { KVSTORE_FLOAT32 = 0, KVSTORE_FLOAT64 = 1 };

// The values of KVStoreOption::kind.
enum {
  KVSTORE_OPTION_NUMBER = 0,
  KVSTORE_OPTION_FLAG = 1,
  KVSTORE_OPTION_TEXT = 2,
  KVSTORE_OPTION_LIST = 3
};

// A hyperparameter. Only the fields of its kind are read.
typedef struct KVStoreOption {
  const char* name;
  int32_t kind;
  // A number, or a flag as 0 or 1.
  double number;
  const char* text;
  const double* list;
  size_t list_size;
} KVStoreOption;

// One update of one block of a key. What it points to is valid during the call only.
typedef struct KVStoreUpdateArgs {
  size_t struct_size;
  // The key's name. It is followed by a NUL, which key_size does not count.
  const char* key;
  size_t key_size;
  // The index of the block's first element within the key.
  int64_t offset;
  // Counts this block's updates by this updater, from 1.
  int64_t step;
  // One for each of the updater's defaults, in their order, with what the worker set.
  const KVStoreOption* hyperparameters;

  // Every array below holds `size` elements of `dtype`. It is flat, unless whole_tensor is set.
  int32_t dtype;
  int32_t ndim;
  const int64_t* shape;
  int64_t size;
  // The updater changes the weight in place.
  void* weight;
  // The sum, or the mean, of the round's pushes. The updater may use it as scratch space.
  void* gradient;
  // num_states arrays, to be changed in place; zeros at first. Keep no state elsewhere.
  void* const* state;
  // How many workers' pushes `gradient` is made of.
  int32_t contributors;
  // NULL, unless rows were pushed. Then the arrays are matrices, with a row for each of these ids.
  const int64_t* ids;
} KVStoreUpdateArgs;

// Both functions return NULL, or a message if they fail. The store copies the message before the
// same thread calls the plug-in again. They may be called from several threads at once.
typedef struct KVStoreUpdater {
  size_t struct_size;
  const char* name;
  // Passed to both functions.
  void* context;
  // A failure fails the job.
  const char* (*update)(void* context, const KVStoreUpdateArgs* args);
  // Optional. A failure fails the SetOptimizer call that gave these hyperparameters.
  const char* (*check)(void* context, const KVStoreOption* hyperparameters);
  // Every hyperparameter, with its default. Other names, and other kinds of value, are refused.
  const KVStoreOption* defaults;
  size_t num_defaults;
  int32_t num_states;
  // If not 0, keeps the updater's keys in one block, with their shapes.
  int32_t whole_tensor;
  // If not 0, promises that equal arguments give equal bits on every server. A shard's second copy
  // then runs the updater too, instead of being sent the weight and all state after each update.
  int32_t deterministic;
} KVStoreUpdater;

typedef struct KVStorePlugin {
  // KVSTORE_PLUGIN_ABI_VERSION. It comes first in every version.
  uint32_t abi_version;
  size_t struct_size;
  const KVStoreUpdater* const* updaters;
  size_t num_updaters;
} KVStorePlugin;

// The entry point, called at each load. What it returns stays valid while the library is loaded;
// NULL fails the load.
__attribute__((visibility("default"))) const KVStorePlugin* kvstore_plugin(void);

#ifdef __cplusplus
}  // extern "C"
#endif
