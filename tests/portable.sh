#!/usr/bin/env bash
# `make portable`: other CPUs, another compiler, other Pythons. Needs x86-64 Linux and Debian's
# qemu-user, g++-aarch64-linux-gnu and clang. OLDEST and NEWEST name the two Pythons to try.
set -euo pipefail
work=$PWD/build/portable
rm -rf "$work" && mkdir -p "$work"
core_tests=(tests/{core,losses,formula})

# From the sdist to a wheel, installed and tested in an environment of its own.
try() {
  local name=$1 python=$2 numpy=$3
  "$python" -m venv "$work/$name"
  local pip=("$work/$name/bin/python" -m pip --quiet)
  "${pip[@]}" install 'pip>=25.1'
  "${pip[@]}" wheel --no-deps -w "$work/$name" -Ccmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=ON "$work"/*.tar.gz
  "${pip[@]}" install --group core-test "$numpy" "$work/$name"/*.whl
  "$work/$name/bin/python" -m pytest -q -n auto "${core_tests[@]}"
}

pip install --quiet build auditwheel patchelf
python -m build --sdist --no-isolation -o "$work"
CXX=g++ try oldest "${OLDEST:-python3.10}" 'numpy==1.24.*'
CXX=clang++ try newest "${NEWEST:-python3.13}" numpy

auditwheel repair -w "$work/repaired" "$work"/oldest/*.whl
package=$(echo "$work"/oldest/lib/*/site-packages/fusedloss)
du -sk "$package"
test "$(du -sk "$package" | cut -f1)" -lt $((15 * 1024))
for library in "$work"/*/lib/*/site-packages/fusedloss/libfusedloss_*.so; do
  test "$(nm -D --defined-only --format=just-symbols "$library")" = fusedloss_kernels
done

# Forcing the baseline on a new CPU would not notice an instruction that an old one lacks.
for cpu in Nehalem:baseline Haswell:avx2; do
  "$work/oldest/bin/python" -m tests.native.cases pickle |
    OPENBLAS_CORETYPE=${cpu%:*} qemu-x86_64 -cpu "${cpu%:*}" "$work/oldest/bin/python" \
      -m tests.native.cases "${cpu#*:}" 2> >(grep -v "TCG doesn't support" >&2)
done

cmake -S . -B "$work/neon" -G Ninja -DFUSEDLOSS_PYTHON=OFF -DCMAKE_BUILD_TYPE=Release \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_COMPILE_WARNING_AS_ERROR=ON \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
cmake --build "$work/neon"
"$work/oldest/bin/python" -m tests.native.cases |
  qemu-aarch64 -L /usr/aarch64-linux-gnu "$work/neon/tests/native/check_kernels" "$work/neon/libfusedloss_neon.so"
