kvstore_module(checkpoint
  SOURCES checksum.cc contents.cc export.cc file.cc generations.cc json.cc manifest.cc
          part_header.cc part_reader.cc part_writer.cc reader.cc reassemble.cc record_reader.cc
          repartition.cc restore.cc row_sorter.cc safetensors.cc table_export.cc table_folder.cc
          table_json.cc writer.cc
  DEPS kv_table)
target_link_libraries(kv_checkpoint PRIVATE nlohmann_json::nlohmann_json PkgConfig::xxhash
                                            simdjson::simdjson)
