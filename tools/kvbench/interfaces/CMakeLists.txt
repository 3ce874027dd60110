add_library(kvbench_interface OBJECT interface.cc)
target_include_directories(kvbench_interface PRIVATE ..)

# kvbench_interface(NAME LIBRARY) builds NAME_interface.cc into a module that native.py loads.
function(kvbench_interface name library)
  add_library(kvbench_${name}_interface MODULE ${name}_interface.cc)
  target_link_libraries(kvbench_${name}_interface PRIVATE kvbench_interface ${library})
  add_dependencies(benchmarks kvbench_${name}_interface)
endfunction()

kvbench_interface(cpp kvstore::kvstore)
kvbench_interface(c kvstore::kvstore)
kvbench_interface(ps kvstore::ps)
if(MPI_CXX_FOUND)
  kvbench_interface(mpi MPI::MPI_CXX)
endif()
add_dependencies(benchmarks kvctl)
