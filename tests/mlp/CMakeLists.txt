kvstore_test(mlp_test SOURCES dataset_test.cc model_test.cc DEPS mlp_parts ZLIB::ZLIB)
