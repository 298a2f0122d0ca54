# Instruments everything for EXPERTILE_SANITIZERS, with clang. A finding ends the program.
add_compile_options(-O1 -g1 -fno-omit-frame-pointer -fsanitize=${EXPERTILE_SANITIZERS}
                    -fno-sanitize-recover=all)
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_link_options(-fsanitize=${EXPERTILE_SANITIZERS})
