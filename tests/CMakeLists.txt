include(GoogleTest)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(expertile_test_support STATIC ${support_sources})
target_include_directories(expertile_test_support PUBLIC .)
target_link_libraries(expertile_test_support PUBLIC expertile_objects expertile_reference GTest::gmock)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(expertile_tests ${test_sources})
target_link_libraries(expertile_tests PRIVATE expertile_test_support GTest::gtest_main)
# They take longer to compile than to run.
target_compile_options(expertile_tests PRIVATE $<$<CONFIG:Release>:-O1>)
gtest_discover_tests(expertile_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)

# The GPU's tests again, on the kernels that other GPUs get.
foreach(backend portable portable:sm_86)
  add_test(NAME "Gpu.Backend/${backend}" COMMAND expertile_tests --gtest_filter=*/Gpu:Gpu*)
  set_tests_properties("Gpu.Backend/${backend}" PROPERTIES ENVIRONMENT EXPERTILE_BACKEND=${backend}
                       SKIP_REGULAR_EXPRESSION "PASSED  . 0 tests")
endforeach()

add_test(
  NAME Install.ExamplesBuildAndRunAsASeparateProject
  COMMAND "${CMAKE_COMMAND}" "-DBUILD=${PROJECT_BINARY_DIR}"
          "-DEXAMPLES=${PROJECT_SOURCE_DIR}/examples" "-DCOMPILER=${CMAKE_CXX_COMPILER}"
          "-DFLAGS=${CMAKE_CXX_FLAGS}" -P "${CMAKE_CURRENT_SOURCE_DIR}/install_test.cmake")

# `make fuzz` builds it, with clang.
add_executable(expertile_fuzz EXCLUDE_FROM_ALL fuzz/parsers.cpp)
target_link_libraries(expertile_fuzz PRIVATE expertile_objects -fsanitize=fuzzer)

if(EXPERTILE_BLACKWELL)
  add_executable(expertile_blackwell_tests)
  set_target_properties(expertile_blackwell_tests PROPERTIES LINKER_LANGUAGE CXX)
  target_link_libraries(expertile_blackwell_tests PRIVATE expertile_test_support GTest::gtest_main)
  expertile_add_cuda(expertile_blackwell_tests blackwell/table_test.cu 90)
  gtest_discover_tests(expertile_blackwell_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
                       PROPERTIES LABELS blackwell)
endif()
