#!/usr/bin/env bash
# `make windows`: the tests that need no framework, on the Windows wheel under Debian's wine.
set -euo pipefail
python=build/wheels/python-windows-3.12

# pip goes by this system's markers, so what Windows alone needs is named. Newer versions of
# Hypothesis need bcryptprimitives.dll, which Wine 8 lacks.
rm -rf "$python/Lib/site-packages"
pip install --quiet --target "$python/Lib/site-packages" --no-compile \
  --platform win_amd64 --python-version 3.12 --only-binary :all: \
  --group core-test colorama tzdata 'hypothesis<6.150' dist/*-cp312-win_amd64.whl

export WINEPREFIX=$PWD/build/wheels/wine WINEDEBUG=-all
# Wine 8 lacks parts of WMI and of the C library. Python does without the first, and brings
# Microsoft's own of the second. A crash must not wait in a debugger.
export WINEDLLOVERRIDES='wbemprox,winedbg.exe=;ucrtbase=n,b'
# Python cannot start under Wine with a file for a standard stream.
: | wine "$python/python.exe" -m pytest -q -n auto -p no:cacheprovider "$@" 2>&1 | cat
