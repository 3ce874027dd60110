add_subdirectory(kvbench)
add_subdirectory(kvctl)
add_subdirectory(kvstored)
add_subdirectory(launch)
