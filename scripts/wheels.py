"""Cross-builds the wheels into dist/, on x86-64 Linux. It needs micromamba.

Linux's are built by GCC against glibc 2.28, and the others by Zig's Clang, which carries the
headers and libraries of Windows and macOS. The compilers and Python's headers are conda-forge's.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import ziglang

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "build" / "wheels"
PYTHONS = ["3.10", "3.11", "3.12", "3.13", "3.14"]
ZIG = Path(ziglang.__file__).with_name("zig")


class Platform(NamedTuple):
    tag: str
    conda: str  # its name on conda-forge
    system: str
    processor: str
    compiler: str
    module_suffix: str  # with {} for Python's version
    gcc: int = 0  # its version, if it is the compiler


def _linux(processor: str, conda: str, *, gcc: int) -> Platform:
    return Platform(
        tag=f"manylinux_2_28_{processor}",
        conda=conda,
        system="Linux",
        processor=processor,
        compiler=f"{WORK}/gcc-{conda}/bin/{processor}-conda-linux-gnu-g++",
        module_suffix=f".cpython-{{}}-{processor}-linux-gnu.so",
        gcc=gcc,
    )


PLATFORMS = {
    # The kernels of GCC 14 are no faster, and half as large again.
    "linux": _linux("x86_64", "linux-64", gcc=12),
    "linux-arm": _linux("aarch64", "linux-aarch64", gcc=14),
    "windows": Platform(
        tag="win_amd64",
        conda="win-64",
        system="Windows",
        processor="AMD64",
        compiler=f"{ZIG} c++ -target x86_64-windows-gnu",
        module_suffix=".cp{}-win_amd64.pyd",
    ),
    "macos-arm": Platform(
        tag="macosx_11_0_arm64",
        conda="osx-arm64",
        system="Darwin",
        processor="arm64",
        compiler=f"{ZIG} c++ -target aarch64-macos.11.0",
        module_suffix=".cpython-{}-darwin.so",
    ),
}


def run(*command: str | Path, **environment: str) -> None:
    subprocess.run(command, check=True, env=os.environ | environment)


def install(prefix: Path, conda_platform: str, *packages: str) -> None:
    if not prefix.exists():
        create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge"]
        place = ["--prefix", str(prefix), "--platform", conda_platform]
        run(*create, *place, *packages, CONDA_OVERRIDE_OSX="11.0")


def install_gcc(platform: Platform) -> None:
    prefix, target = WORK / f"gcc-{platform.conda}", platform.conda
    install(prefix, "linux-64", f"gxx_impl_{target}={platform.gcc}", f"sysroot_{target}=2.28")
    # As it comes, it makes every library search its own folder at run time.
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        specs.write_text(specs.read_text().replace(f"%{{!static:-rpath {prefix}/lib}}", ""))


def build(name: str, python: str) -> None:
    platform, version = PLATFORMS[name], python.replace(".", "")
    prefix = WORK / f"python-{name}-{python}"
    install(prefix, platform.conda, f"python={python}", f"python_abi={python}=*_cp{version}")
    defines = {
        "CMAKE_SYSTEM_NAME": platform.system,
        "CMAKE_SYSTEM_PROCESSOR": platform.processor,
        "CMAKE_COMPILE_WARNING_AS_ERROR": "ON",
        "FUSEDLOSS_TARGET_PYTHON": prefix,
        "FUSEDLOSS_MODULE_SUFFIX": platform.module_suffix.format(version),
    }
    if platform.gcc:
        install_gcc(platform)
        # The systems that have this glibc have an older C++ library.
        defines["CMAKE_MODULE_LINKER_FLAGS"] = (
            "-s -static-libstdc++ -Wl,--exclude-libs,ALL,--gc-sections"
        )
    # The kernels do not depend on Python's version, so one folder builds them once for all.
    settings = [
        f"build-dir={WORK / name}",
        f"wheel.tags=cp{version}-cp{version}-{platform.tag}",
        "install.strip=false",
        *(f"cmake.define.{key}={value}" for key, value in defines.items()),
    ]
    pip = [sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps"]
    run(*pip, "-w", ROOT / "dist", *(f"-C{x}" for x in settings), ROOT, CXX=platform.compiler)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platform", nargs="+", choices=PLATFORMS, default=list(PLATFORMS))
    parser.add_argument("--python", nargs="+", choices=PYTHONS, default=PYTHONS)
    options = parser.parse_args()
    for name in options.platform:
        for python in options.python:
            build(name, python)


if __name__ == "__main__":
    main()
