# The kernels' headers travel inside the library, for NVRTC.
file(GLOB_RECURSE kernel_headers CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}"
     device/* numeric/*)
set(embed_script "${PROJECT_SOURCE_DIR}/cmake/embed_headers.cmake")
add_custom_command(
  OUTPUT embedded_headers.cpp
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${CMAKE_CURRENT_SOURCE_DIR}" "-DHEADERS=${kernel_headers}"
          -DOUTPUT=embedded_headers.cpp -P "${embed_script}"
  DEPENDS ${kernel_headers} "${embed_script}"
  VERBATIM)

# Tests link the objects, to reach what the shared library hides.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(expertile_objects OBJECT ${sources} embedded_headers.cpp)
target_include_directories(expertile_objects PUBLIC . "${PROJECT_SOURCE_DIR}/include")
target_compile_definitions(expertile_objects PRIVATE EXPERTILE_VERSION="${PROJECT_VERSION}")
target_link_libraries(
  expertile_objects PUBLIC hwy::hwy fmt::fmt nlohmann_json::nlohmann_json
                           xxHash::header OpenMP::OpenMP_CXX Threads::Threads ${CMAKE_DL_LIBS})

# Tracing and emitting happen once for a kernel, so the time to build them counts for more.
file(GLOB tile_sources tile/*.cpp api/tile.cpp)
set_source_files_properties(${tile_sources} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-Os>)
set_source_files_properties(tile/interpreter.cpp tile/functions.cpp
                            PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)

# The fuzzers are guided by the parsers' branches alone, which keeps the kernels fast.
if(EXPERTILE_SANITIZERS MATCHES address)
  file(GLOB parser_sources io/*.cpp tile/*.cpp)
  set_source_files_properties(${parser_sources} PROPERTIES COMPILE_FLAGS -fsanitize=fuzzer-no-link)
endif()

if(EXPERTILE_BLACKWELL)
  add_library(expertile_blackwell STATIC)
  set_target_properties(expertile_blackwell PROPERTIES LINKER_LANGUAGE CXX)
  target_include_directories(expertile_blackwell PRIVATE "${PROJECT_SOURCE_DIR}/include"
                                                         "${CMAKE_CURRENT_SOURCE_DIR}")
  # 100f is every 10.x. The kernels of launch.cu are also tested on Hopper.
  expertile_add_cuda(expertile_blackwell cuda/sm100/one_sm.cu 100f)
  expertile_add_cuda(expertile_blackwell cuda/sm100/two_sm.cu 100f)
  expertile_add_cuda(expertile_blackwell cuda/sm100/launch.cu 90 100f)
  target_link_libraries(expertile_blackwell PUBLIC "${EXPERTILE_CUDART}" rt)
  target_link_libraries(expertile_objects PUBLIC expertile_blackwell)
  set_source_files_properties(cuda/sm100/native.cpp PROPERTIES COMPILE_DEFINITIONS
                                                               EXPERTILE_BLACKWELL)
endif()

add_library(expertile SHARED)
add_library(expertile::expertile ALIAS expertile)
target_link_libraries(expertile PRIVATE expertile_objects)
target_include_directories(expertile PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_compile_features(expertile PUBLIC cxx_std_20)
