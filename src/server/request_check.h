#pragma once

#include "protocol/batch.h"
#include "updater/rule.h"

namespace kvstore {

// Validates a request from the wire, for ShardStore, on the lane's thread. Returns why it cannot be
// served, or null. Our own clients refuse all such calls themselves. `rank` is -1 for a reader, and
// `rule` is that of a push that names one.
const char* FaultOf(const KeySpec& key, int rank, const RequestRecord& record,
                    const Buffer& payload, const Rule* rule);

}  // namespace kvstore
