add_library(kvbench_common STATIC benchmark.cc thread_times.cc values.cc workloads.cc)
target_include_directories(kvbench_common PUBLIC .)
target_link_libraries(kvbench_common PRIVATE PkgConfig::gflags)

add_executable(kvbench kvbench.cc resource_benchmarks.cc server_memory.cc store_trainer.cc
                       table_benchmarks.cc thread_benchmarks.cc)
target_link_libraries(kvbench PRIVATE kvbench_common kvstore::kvstore PkgConfig::gflags
                                      Threads::Threads)
if(KVSTORE_WITH_CUDA)
  target_sources(kvbench PRIVATE bare_copies.cc gpu_benchmarks.cc)
  target_compile_definitions(kvbench PRIVATE KVBENCH_WITH_CUDA)
  target_link_libraries(kvbench PRIVATE CUDA::cudart_static)
endif()
install(TARGETS kvbench)

add_executable(kvbench_failover kvbench_failover.cc)
target_link_libraries(kvbench_failover PRIVATE PkgConfig::gflags kvstore::kvstore)

add_executable(kvbench_floor kvbench_floor.cc)
target_link_libraries(kvbench_floor PRIVATE kvbench_common Threads::Threads)

add_library(kvbench_peer STATIC plain_trainer.cc)
target_include_directories(kvbench_peer PRIVATE ${PROJECT_SOURCE_DIR}/include
                                                ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(kvbench_peer PUBLIC kvbench_common)

add_library(kvbench_foreign MODULE kvbench_foreign.cc)
target_link_libraries(kvbench_foreign PRIVATE kvbench_peer)

add_executable(kvbench_overlap kvbench_overlap.cc)
target_link_libraries(kvbench_overlap PRIVATE kvbench_common PkgConfig::gflags kvstore::kvstore)

add_executable(kvbench_wire kvbench_wire.cc)
target_link_libraries(kvbench_wire PRIVATE PkgConfig::gflags)

# All that scripts/bench runs.
add_custom_target(benchmarks)
add_dependencies(benchmarks kvbench kvbench_failover kvbench_floor kvbench_foreign kvbench_overlap
                 kvbench_wire kvlaunch kvstored)
if(KVSTORE_BUILD_EXAMPLES)
  add_dependencies(benchmarks mlp)
endif()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_CXX_FOUND)
  add_executable(kvbench_mpi kvbench_mpi.cc)
  target_link_libraries(kvbench_mpi PRIVATE kvbench_peer MPI::MPI_CXX)
  add_dependencies(benchmarks kvbench_mpi)
endif()

find_package(Gloo QUIET)
if(Gloo_FOUND)
  add_executable(kvbench_gloo kvbench_gloo.cc)
  target_link_libraries(kvbench_gloo PRIVATE kvbench_peer gloo PkgConfig::gflags Threads::Threads)
  add_dependencies(benchmarks kvbench_gloo)
endif()

add_subdirectory(interfaces)
