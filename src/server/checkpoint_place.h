#pragma once

#include <string>

#include "base/config.h"

namespace kvstore {

// Decides which paths a worker may make this server read and write, and returns the path to use for
// one that came over the wire. It blocks on storage, so CheckpointService calls it on its storage
// thread, before it touches any file. A refusal throws Error.
std::string AllowCheckpointPath(const Config& config, const std::string& path);

}  // namespace kvstore
