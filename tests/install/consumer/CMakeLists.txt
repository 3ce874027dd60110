cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

find_package(kvstore 0.1 REQUIRED)
add_executable(fit_line fit_line.cc)
target_link_libraries(fit_line PRIVATE kvstore::kvstore)
