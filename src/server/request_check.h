#pragma once

#include "protocol/batch.h"
#include "updater/rule.h"

namespace kvstore {

// Why a client's record about a block of `key` cannot be served, or null. Our own clients refuse
// all such calls themselves. `rank` is -1 for a reader, and `rule` is that of a push that names
// one.
const char* FaultOf(const KeySpec& key, int rank, const RequestRecord& record,
                    const Buffer& payload, const Rule* rule);

}  // namespace kvstore
