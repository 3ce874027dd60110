add_executable(kvctl checkpoint_commands.cc drain.cc main.cc)
target_compile_definitions(kvctl PRIVATE KVSTORE_VERSION="${PROJECT_VERSION}")
target_link_libraries(kvctl PRIVATE kv_checkpoint kv_node)
install(TARGETS kvctl)
