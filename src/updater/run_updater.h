#pragma once

#include "kvstore/updater.h"

// Calls a user's C++ Updater. UserRule and the plug-in adapter use it, on the thread that updates
// the block.
namespace kvstore {

// Leaves the results in the memory that `args` viewed at first, even if the updater assigned other
// arrays to the handles. Throws what the updater throws, or Error if those arrays do not fit.
void RunUpdater(const Updater& updater, UpdateArgs& args);

}  // namespace kvstore
