add_executable(expertile_cli ceilings.cpp check.cpp checkpoint_commands.cpp commands.cpp layer.cpp
                             main.cpp measure.cpp report_json.cpp report_text.cpp tokens.cpp)
set_target_properties(expertile_cli PROPERTIES OUTPUT_NAME expertile)
target_link_libraries(
  expertile_cli PRIVATE expertile expertile_reference CLI11::CLI11 fmt::fmt hwy::hwy
                        nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)
install(TARGETS expertile_cli)
