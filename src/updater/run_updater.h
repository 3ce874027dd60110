#pragma once

#include "kvstore/updater.h"

namespace kvstore {

// Calls the updater, and leaves its results in the memory that `args` viewed at first, even if it
// assigned other arrays to the handles. Throws what it throws, or Error if those arrays do not fit.
void RunUpdater(const Updater& updater, UpdateArgs& args);

}  // namespace kvstore
