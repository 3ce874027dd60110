// Makes LAMB a plug-in, for `kvstored --plugin liblamb.so`.

#include "kvstore/plugin_adapter.h"
#include "lamb.h"

const KVStorePlugin* kvstore_plugin() {
  static const kvstore::PluginAdapter adapter({{"lamb", MakeLamb()}});
  return adapter.plugin();
}
