# It calls the public API, which whoever links it supplies: the shared library or its objects.
add_library(expertile_reference STATIC errors.cpp experts.cpp routing.cpp values.cpp)
target_include_directories(expertile_reference PUBLIC "${PROJECT_SOURCE_DIR}"
                                                      "${PROJECT_SOURCE_DIR}/include")
target_link_libraries(expertile_reference PRIVATE OpenMP::OpenMP_CXX)

# Instrumented, its products would take most of the tests' time.
if(EXPERTILE_SANITIZERS)
  set_source_files_properties(experts.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-sanitize=all")
endif()
