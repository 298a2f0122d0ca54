# Instruments everything for EXPERTILE_SANITIZERS, with clang. A finding ends the program.
add_compile_options(-O1 -g1 -fno-omit-frame-pointer -fsanitize=${EXPERTILE_SANITIZERS}
                    -fno-sanitize-recover=all -Wno-pass-failed)
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_link_options(-fsanitize=${EXPERTILE_SANITIZERS})

# clang compiles the body of an OpenMP loop without the instruction set of the function around it,
# so these builds have only the machine's own. That must not fuse the scalar code's products.
add_compile_options(-march=native -ffp-contract=off)
add_compile_definitions(HWY_COMPILE_ONLY_STATIC)
