include(cmake/require.cmake)
list(APPEND CMAKE_MODULE_PATH "${CMAKE_CURRENT_LIST_DIR}")

find_package(Threads REQUIRED)
find_package(OpenMP COMPONENTS CXX)
if(NOT OpenMP_FOUND)
  message(FATAL_ERROR "OpenMP was not found: use g++, or install libomp-dev for clang")
endif()

expertile_require(
  hwy 1.0.3
  DEBIAN libhwy-dev
  GITHUB google/highway 457c891775a7397bdb0376bb1031e6e027af1c48 # 1.2.0
  TURN_OFF HWY_ENABLE_CONTRIB HWY_ENABLE_EXAMPLES HWY_ENABLE_INSTALL HWY_ENABLE_TESTS)
expertile_require(
  fmt 9
  DEBIAN libfmt-dev
  GITHUB fmtlib/fmt e69e5f977d458f2650bb346dadf2ad30c5320281) # 10.2.1
expertile_require(
  nlohmann_json 3.11
  DEBIAN nlohmann-json3-dev
  GITHUB nlohmann/json 9cca280a4d0ccf0c08f47a99aa71d1b0e52f8d03) # 3.11.3
expertile_require(
  CLI11 2.1
  DEBIAN libcli11-dev
  GITHUB CLIUtils/CLI11 6c7b07a878ad834957b98d0f9ce1dbe0cb204fc9) # 2.4.2
expertile_require(
  xxHash 0.8
  DEBIAN libxxhash-dev
  GITHUB Cyan4973/xxHash bbb27a5efb85b92a0486cf361a8635715a53f6ba) # 0.8.2
if(EXPERTILE_BUILD_TESTS)
  expertile_require(
    GTest 1.11
    DEBIAN libgmock-dev
    GITHUB google/googletest b514bdc898e2951020cbdca1304b75f5950d1f59) # 1.15.2
endif()

# Built from source, these two lack the targets that their installed packages have.
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()
if(NOT TARGET xxHash::header)
  add_library(xxHash::header INTERFACE IMPORTED)
  target_include_directories(xxHash::header INTERFACE "${xxHash_SOURCE_DIR}")
endif()

# Installs a shared library as one file, under the name by which the loader asks for it.
function(expertile_install_library name)
  get_target_property(type ${name}::${name} TYPE)
  if(type STREQUAL "SHARED_LIBRARY")
    install(FILES "$<TARGET_FILE:${name}::${name}>"
            RENAME "$<TARGET_SONAME_FILE_NAME:${name}::${name}>" ${ARGN})
  endif()
endfunction()
set(EXPERTILE_LINKED_LIBRARIES hwy fmt)
