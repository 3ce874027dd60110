add_library(lamb_updater STATIC lamb.cc)
target_include_directories(lamb_updater PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(lamb_updater PUBLIC kvstore::kvstore)

add_library(lamb_plugin MODULE plugin.cc)
set_target_properties(lamb_plugin PROPERTIES OUTPUT_NAME lamb)
target_link_libraries(lamb_plugin PRIVATE lamb_updater)

add_executable(lamb_train train.cc)
target_link_libraries(lamb_train PRIVATE lamb_updater)
