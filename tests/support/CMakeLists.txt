# Whoever links this chooses the shared library or its modules.
add_library(test_cluster OBJECT cluster.cc)
target_compile_options(test_cluster PRIVATE -O0)
target_include_directories(test_cluster PRIVATE ${PROJECT_SOURCE_DIR}/include
                                                ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(test_cluster PUBLIC GTest::gmock)
