add_subdirectory(lamb)
add_subdirectory(mlp)
