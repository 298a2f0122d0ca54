# What `cmake --install` gives: the library, its headers and the package for find_package.
include(CMakePackageConfigHelpers)
set(CMAKE_INSTALL_LIBDIR lib CACHE PATH "Where libraries go, below the prefix")
include(GNUInstallDirs)

install(TARGETS expertile EXPORT expertile INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/expertile TYPE INCLUDE)
foreach(name IN LISTS EXPERTILE_LINKED_LIBRARIES)
  cmake_path(IS_PREFIX EXPERTILE_UNPACKED "${${name}_DIR}" is_unpacked)
  if(is_unpacked)
    expertile_install_library(${name} TYPE LIB)
  endif()
endforeach()

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/expertile")
install(EXPORT expertile NAMESPACE expertile:: FILE expertileConfig.cmake
        DESTINATION "${package_folder}")
write_basic_package_version_file(expertileConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES "${PROJECT_BINARY_DIR}/expertileConfigVersion.cmake" DESTINATION "${package_folder}")
