find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(FATAL_ERROR "Python 3.10 or later, with its headers, was not found: install python3-dev")
endif()
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG QUIET)
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "nanobind was not found: ${Python_EXECUTABLE} -m pip install nanobind")
endif()

nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS call.cpp core.cpp)
target_link_libraries(_core PRIVATE expertile)
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/lib")

nanobind_add_module(_native NB_SUPPRESS_WARNINGS tile.cpp)
target_link_libraries(_native PRIVATE expertile)
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")

# The package is one folder that can be moved anywhere. These rules fill both the wheel and
# python/expertile in the build folder.
set(component COMPONENT python EXCLUDE_FROM_ALL)
install(DIRECTORY expertile DESTINATION . ${component} PATTERN __pycache__ EXCLUDE)
install(TARGETS _core LIBRARY DESTINATION expertile ${component})
install(TARGETS _native LIBRARY DESTINATION expertile/tile ${component})
install(TARGETS expertile LIBRARY DESTINATION expertile/lib ${component})
install(TARGETS expertile_cli RUNTIME DESTINATION expertile/bin ${component})
foreach(name IN LISTS EXPERTILE_LINKED_LIBRARIES)
  expertile_install_library(${name} DESTINATION expertile/lib ${component})
endforeach()

add_custom_target(
  python_package ALL
  COMMAND "${CMAKE_COMMAND}" -E env --unset=DESTDIR "${CMAKE_COMMAND}" --install
          "${CMAKE_CURRENT_BINARY_DIR}" --component python --prefix "${CMAKE_CURRENT_BINARY_DIR}"
  DEPENDS _core _native expertile_cli
  COMMENT "Laying out the Python package"
  VERBATIM)
