// The C functions on a reader.

#include "kvstore/reader.h"

#include "c_api/boundary.h"

namespace c = kvstore::c_api;

struct KVStoreReader {
  std::unique_ptr<kvstore::Reader> reader;
};

namespace {

kvstore::Reader& Of(KVStoreReader* reader) { return *c::NotNull(reader, "reader")->reader; }

}  // namespace

KVStoreStatus kvstore_connect(const char* job_file, const KVStoreOption* config, size_t num_config,
                              KVStoreReader** reader) {
  return c::Making(reader, [&] {
    return kvstore::Connect(c::Text(job_file, "job_file"), {},
                            c::ToOptions(config, num_config, "config"));
  });
}

void kvstore_reader_free(KVStoreReader* reader) { delete reader; }

KVStoreStatus kvstore_reader_keys(KVStoreReader* reader,
                                  void (*visit)(void* context, const KVStoreKeyInfo* key),
                                  void* context) {
  return c::Guarded([&] {
    c::NotNull(visit, "visit");
    for (const kvstore::KeyInfo& key : Of(reader).Keys()) {
      const KVStoreKeyInfo info = {.struct_size = sizeof(KVStoreKeyInfo),
                                   .name = key.name.c_str(),
                                   .shape = key.shape.data(),
                                   .ndim = key.shape.size(),
                                   .dtype = static_cast<int32_t>(key.dtype),
                                   .whole = key.whole,
                                   .table = key.table};
      visit(context, &info);
    }
  });
}

KVStoreStatus kvstore_reader_pull(KVStoreReader* reader, const char* key, KVStoreArray* out,
                                  KVStoreFuture** future) {
  return c::Starting(future,
                     [&] { return Of(reader).Pull(c::Text(key, "key"), c::Array(out, "out")); });
}

KVStoreStatus kvstore_reader_pull_rows(KVStoreReader* reader, const char* key, KVStoreArray* ids,
                                       KVStoreArray* out, KVStoreFuture** future) {
  return c::Starting(future, [&] {
    return Of(reader).PullRows(c::Text(key, "key"), c::Array(ids, "ids"), c::Array(out, "out"));
  });
}

KVStoreStatus kvstore_reader_pull_whole(KVStoreReader* reader, const char* key, KVStoreArray* out,
                                        int64_t* version) {
  return c::Returning(
      version, [&] { return Of(reader).PullWhole(c::Text(key, "key"), c::Array(out, "out")); });
}

KVStoreStatus kvstore_reader_pull_newer(KVStoreReader* reader, const char* key, KVStoreArray* out,
                                        int64_t after, double seconds, int64_t* version) {
  return c::Returning(version, [&] {
    const std::chrono::duration<double> timeout(seconds);
    return Of(reader)
        .PullNewer(c::Text(key, "key"), c::Array(out, "out"), after, timeout)
        .value_or(after);
  });
}
