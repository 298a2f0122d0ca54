# The long checks of docs/testing.md. CI runs none of them.
CLANG ?= clang++
SECONDS ?= 60
PARSERS ?= safetensors checkpoint tile
SANITIZER_TOOLS ?= memcheck racecheck synccheck initcheck

.PHONY: test-random test-soak test-asan test-asan-python test-tsan test-compute-sanitizer \
        test-install fuzz scaling

test-random: build $(VENV)/test.installed
	$(TESTED_PYTHON) tests/python/random_run.py $(ARGS)

test-soak: build $(VENV)/test.installed
	$(TESTED_PYTHON) tests/python/soak.py --seconds $(SECONDS) $(ARGS)

scaling: build $(VENV)/test.installed
	$(TESTED_PYTHON) bench/scaling.py

test-install:
	PYTHON="$(PYTHON)" tests/install_test.sh

# Builds the targets $(3) in the folder $(1), under the sanitizers $(2), with the options $(4).
define sanitized
	cmake -B $(1) -DEXPERTILE_BUILD_TESTS=ON -DCMAKE_CXX_COMPILER="$(CLANG)" \
	      -DCMAKE_BUILD_TYPE=Sanitized -DEXPERTILE_SANITIZERS=$(2) $(4) $(CMAKE_ARGS)
	cmake --build $(1) --parallel $(JOBS) --target $(3)
endef
ASAN = address,undefined

# With fewer threads at first, LLVM's OpenMP leaks an array of its own when a test asks for more.
test-asan: $(TOOLS)
	$(call sanitized,$(BUILD)-asan,$(ASAN),expertile_tests)
	ASAN_OPTIONS=protect_shadow_gap=0 OMP_NUM_THREADS=4 \
	  $(BUILD)-asan/tests/expertile_tests --gtest_brief=1 $(ARGS)

# Python itself is built without the sanitizers, so their library must be loaded ahead of it, and
# that of C++ too for exceptions to work. It frees little at exit, so leaks are not looked for.
BINDING_TESTS = errors experts frameworks functions grouped_gemm moe records tile_errors tile_kernels \
                topk values
test-asan-python: $(TOOLS) $(VENV)/build.installed $(VENV)/test.installed
	$(call sanitized,$(BUILD)-asan,$(ASAN),python_package,$(WITH_PYTHON))
	LD_PRELOAD="$$("$(CLANG)" -print-file-name=libclang_rt.asan-x86_64.so) libstdc++.so.6" \
	  ASAN_OPTIONS=protect_shadow_gap=0:detect_leaks=0 PYTHONPATH="$(BUILD)-asan/python" \
	  "$(BIN)/python" -m pytest -q --capture=sys $(BINDING_TESTS:%=tests/python/test_%.py) $(ARGS)

# LLVM's OpenMP tells the sanitizer of its barriers, but is not itself built for it.
test-tsan: $(TOOLS)
	$(call sanitized,$(BUILD)-tsan,thread,expertile_tests)
	TSAN_OPTIONS=ignore_noninstrumented_modules=1 OMP_NUM_THREADS=4 \
	  $(BUILD)-tsan/tests/expertile_tests --gtest_brief=1 $(ARGS)

fuzz: build $(VENV)/test.installed
	$(call sanitized,$(BUILD)-asan,$(ASAN),expertile_fuzz)
	$(TESTED_PYTHON) tests/fuzz/seeds.py $(BUILD)-asan/corpus
	cd $(BUILD)-asan && for parser in $(PARSERS); do \
	  TMPDIR=/dev/shm EXPERTILE_FUZZ=$$parser tests/expertile_fuzz corpus/$$parser \
	    -max_total_time=$(SECONDS) -max_len=16384 \
	    -timeout=10 -malloc_limit_mb=256 -rss_limit_mb=2048 -print_final_stats=1 $(ARGS) || exit; \
	done

test-compute-sanitizer: build $(VENV)/nvrtc.installed
	$(WITH_NVRTC) tests/compute_sanitizer.sh $(BUILD)/tests/expertile_tests $(SANITIZER_TOOLS)
