# Each target sets up what it needs in a virtual environment under .venvs.
PYTHON ?= python3
ISAS ?= all
BIN := $(CURDIR)/.venvs/test/bin
WITH := PATH="$(BIN):$$PATH"
SOURCES = $(shell find cpp tests bench -name '*.[ch]pp')
KERNEL_CASES := ^(cross-entropy|options|regression|likelihoods|formula|softmax)
BENCH := $(WITH) python -m bench

# Ninja would take make's two jobs for its limit.
unexport MAKEFLAGS

.PHONY: demo demo-wheel test install lint sanitize fuzz portable wheels windows bench

.venvs/%/ready: pyproject.toml
	$(PYTHON) -m venv .venvs/$*
	.venvs/$*/bin/python -m pip install --quiet 'pip>=25.1'
	.venvs/$*/bin/python -m pip install --quiet --group $*
	touch $@

# It builds the kernels for this CPU alone, while the other packages are being installed.
demo:
	$(MAKE) --no-print-directory -j2 .venvs/demo/ready demo-wheel
	.venvs/demo/bin/python -m pip install --quiet --force-reinstall --no-deps build/demo/*.whl
	.venvs/demo/bin/python examples/demo.py

demo-wheel: .venvs/build/ready
	rm -f build/demo/*.whl
	PATH="$(CURDIR)/.venvs/build/bin:$$PATH" pip wheel --no-build-isolation --no-deps -w build/demo \
		-Cbuild-dir=build/demo/cmake -Ccmake.define.FUSEDLOSS_ISAS=native .

install: .venvs/test/ready
	$(WITH) pip install --no-build-isolation --no-deps -Cbuild-dir=build/test \
		-Ccmake.define.FUSEDLOSS_ISAS=$(ISAS) -Ccmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=ON .

lint: .venvs/test/ready
	$(WITH) ruff check .
	$(WITH) ruff format --check .
	$(WITH) clang-format --dry-run --Werror $(SOURCES)
	$(WITH) mypy

# The workers fill the cores, so no library's threads may spin while they wait.
test:
	$(MAKE) --no-print-directory -j2 install lint
	$(WITH) OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 pytest -q -n auto

fuzz: install
	$(WITH) FUSEDLOSS_EXAMPLES=3500 pytest -q -n auto tests/losses/test_properties.py --hypothesis-show-statistics

sanitize: .venvs/test/ready
	$(WITH) bash tests/sanitize.sh

portable: .venvs/test/ready
	$(WITH) bash tests/portable.sh

wheels: .venvs/wheels/ready
	PATH="$(CURDIR)/.venvs/wheels/bin:$$PATH" python scripts/wheels.py $(ONLY)

windows:
	$(MAKE) --no-print-directory wheels ONLY="--platform windows --python 3.12"
	PATH="$(CURDIR)/.venvs/wheels/bin:$$PATH" bash tests/windows.sh tests/core tests/losses tests/formula

bench: install
	$(WITH) pip install --quiet --group bench
	$(BENCH) --output results/1-main.json
	$(BENCH) --random 1 --output results/2-random.json
	$(BENCH) --filter '$(KERNEL_CASES)' --every 9 --dtype float64 --output results/3-float64.json
	$(BENCH) --filter '$(KERNEL_CASES)' --every 9 --threads 1 --output results/4-one-thread.json
	$(BENCH) --filter '$(KERNEL_CASES)' --every 9 --avx2 --output results/5-avx2.json
	$(BENCH) --filter '^(cross-entropy|regression)' --every 5 --out --output results/6-out.json
	$(BENCH) --regression --output results/7-regression.json
	$(BENCH) --language --output results/8-language.json
	$(BENCH) --specialised --output results/9-specialised.json
	$(BENCH).report results/[1-9]-*.json
	$(BENCH).accuracy
	$(BENCH).boosting
