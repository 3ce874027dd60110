set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

# Parsing headers is most of a build, so a target's sources are compiled together.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 32)

find_program(CCACHE ccache)
if(CCACHE)
  # With paths relative to the source tree, a copy of it, such as pip's clone, hits the same cache.
  execute_process(COMMAND ${CCACHE} --get-config base_dir OUTPUT_VARIABLE users_base_dir
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(NOT users_base_dir)
    set(CCACHE env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
  endif()
endif()
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

set(flags -Wall -Wextra -Wno-missing-field-initializers)
# A fused multiply-add rounds once where other CPUs round twice: results must be the same bits on
# every server. Without errno, square roots vectorise.
list(APPEND flags -ffp-contract=off -fno-math-errno)
# Log lines name their source files, and would otherwise differ in each copy of the tree.
list(APPEND flags -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)
if(KVSTORE_WERROR)
  list(APPEND flags -Werror)
endif()
if(KVSTORE_SANITIZE)
  list(APPEND flags -fsanitize=${KVSTORE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${KVSTORE_SANITIZE})
  # The instrumentation misleads GCC's flow analysis.
  list(APPEND flags $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC 12 warns falsely about "text" + std::string (its bug 105651).
  list(APPEND flags -Wno-restrict)
endif()
# In a unity build, GCC takes the included sources for headers.
set(in_unity_build $<AND:$<COMPILE_LANG_AND_ID:CXX,GNU>,$<BOOL:$<TARGET_PROPERTY:UNITY_BUILD>>>)
add_compile_options($<${in_unity_build}:-Wno-subobject-linkage>)
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${flags}>")
