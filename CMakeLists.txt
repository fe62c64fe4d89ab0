cmake_minimum_required(VERSION 3.20...4.1)

# MSVC has no vector extensions and MinGW's GCC misaligns AVX spills, so Windows takes Zig's Clang.
if(CMAKE_HOST_WIN32 AND NOT DEFINED ENV{CXX})
  set(CMAKE_CXX_COMPILER "${Python_EXECUTABLE}" -m ziglang c++ -target x86_64-windows-gnu)
endif()
set(CMAKE_RC_COMPILER "${CMAKE_COMMAND}")  # CMake insists on one for Windows, and nothing uses it
project(fusedloss LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

set(FUSEDLOSS_EIGEN_DIR "" CACHE PATH "The folder that holds Eigen/Core 5.0; by default, eigency's")
set(FUSEDLOSS_SANITIZE "" CACHE STRING "The value for -fsanitize=, if any")
set(FUSEDLOSS_ISAS all CACHE STRING
    "The instruction sets to build: all, native for this CPU's best alone, or a list of names")
set(FUSEDLOSS_TARGET_PYTHON "" CACHE PATH "For a cross-build, where the target's Python is installed")
set(FUSEDLOSS_MODULE_SUFFIX "" CACHE STRING "For a cross-build, how that Python's modules end")
option(FUSEDLOSS_PYTHON "Build the Python module; otherwise the native checks" ON)

add_compile_options(-Wall -Wextra)
if(FUSEDLOSS_SANITIZE)
  add_compile_options(-fsanitize=${FUSEDLOSS_SANITIZE} -fno-sanitize-recover=all -O1 -g1
                      -fno-sanitize-address-use-after-scope)
  add_link_options(-fsanitize=${FUSEDLOSS_SANITIZE})
endif()
include_directories(cpp)
find_package(Threads REQUIRED)

if(CMAKE_SYSTEM_NAME MATCHES "Windows|Darwin" AND CMAKE_CXX_COMPILER_ARG1 MATCHES "c\\+\\+")
  # Zig adds debugging information unless it is told not to, and makes no bundles for macOS.
  add_compile_options(-g0)
  add_link_options(-s)
  string(REPLACE "-bundle" "-shared" CMAKE_SHARED_MODULE_CREATE_CXX_FLAGS
                 "${CMAKE_SHARED_MODULE_CREATE_CXX_FLAGS}")
endif()

if(FUSEDLOSS_PYTHON AND NOT FUSEDLOSS_TARGET_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
else()
  find_package(Python REQUIRED COMPONENTS Interpreter)
  set(PYBIND11_NOPYTHON ON)
endif()
if(NOT FUSEDLOSS_EIGEN_DIR)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import eigency; print(eigency.get_eigency_eigen_dir())"
    OUTPUT_VARIABLE FUSEDLOSS_EIGEN_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()

# The sweeps over rows are vectorised by hand. At -O3, GCC only bloats the code around them.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT FUSEDLOSS_SANITIZE)
  set_source_files_properties(
    cpp/kernels/losses/row_kernels.cpp cpp/kernels/losses/scoring_kernels.cpp
    PROPERTIES COMPILE_OPTIONS -O2)
endif()

# One library for each instruction set. Each exports a single symbol, so that no inline function
# built with wide flags can stand in for its baseline twin.
function(add_kernels isa)
  set(target fusedloss_${isa})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS cpp/kernels/*.cpp)
  # The longest first, so that the build does not end with one core waiting for it.
  add_library(${target} MODULE cpp/kernels/library.cpp ${sources})
  target_include_directories(${target} SYSTEM PRIVATE "${FUSEDLOSS_EIGEN_DIR}")
  # Without contraction, the value has the same bits whether or not the gradient is wanted.
  target_compile_options(${target} PRIVATE ${ARGN} -ffp-contract=off -fno-math-errno
                         -fno-trapping-math -Wno-ignored-attributes)
  # By default GCC spends long on searches that leave the code as it is. At 80, the code is worse.
  target_compile_options(${target} PRIVATE
                         $<$<CXX_COMPILER_ID:GNU>:--param=sccvn-max-alias-queries-per-access=200>)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")  # elsewhere, a library's symbols never stand in for another's
    target_link_options(${target} PRIVATE
                        LINKER:--version-script=${PROJECT_SOURCE_DIR}/cpp/kernels/exports.map)
  endif()
  install(TARGETS ${target} DESTINATION fusedloss)
endfunction()

set(flags_avx2 -mavx2 -mfma -mf16c)
set(flags_avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c -mprefer-vector-width=512)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(isas neon)
elseif(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64|AMD64")
  message(FATAL_ERROR "fusedloss has kernels for x86-64 and aarch64, not ${CMAKE_SYSTEM_PROCESSOR}")
elseif(FUSEDLOSS_ISAS STREQUAL "all")
  set(isas baseline avx2 avx512)
elseif(FUSEDLOSS_ISAS STREQUAL "native")
  try_run(status compiled "${PROJECT_BINARY_DIR}/best_isa" "${PROJECT_SOURCE_DIR}/cpp/runtime/probe/best_isa.cpp"
          CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${PROJECT_SOURCE_DIR}/cpp" RUN_OUTPUT_VARIABLE isas)
else()
  set(isas ${FUSEDLOSS_ISAS})
endif()
foreach(isa IN LISTS isas)
  add_kernels(${isa} ${flags_${isa}})
endforeach()

if(NOT FUSEDLOSS_PYTHON)
  add_subdirectory(tests/native)
  return()
endif()

file(GLOB module_sources CONFIGURE_DEPENDS cpp/bindings/*.cpp cpp/runtime/*.cpp)
find_package(pybind11 CONFIG REQUIRED)
if(FUSEDLOSS_TARGET_PYTHON)
  include(scripts/cross_module.cmake)
else()
  pybind11_add_module(_fusedloss NO_EXTRAS ${module_sources})
endif()
set_target_properties(_fusedloss PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(_fusedloss PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS _fusedloss DESTINATION fusedloss)

# The notices of the libraries that are compiled in, taken from the copies that were used.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "from importlib.metadata import files; print(next(f.locate() for f in files('pybind11') if f.name == 'LICENSE'))"
  OUTPUT_VARIABLE pybind11_licence OUTPUT_STRIP_TRAILING_WHITESPACE)
file(GLOB eigen_licences "${FUSEDLOSS_EIGEN_DIR}/COPYING.*")
install(FILES ${pybind11_licence} DESTINATION "${SKBUILD_METADATA_DIR}/licenses/pybind11")
install(FILES ${eigen_licences} DESTINATION "${SKBUILD_METADATA_DIR}/licenses/eigen")
if(WIN32)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import ziglang; print(ziglang.__path__[0])"
    OUTPUT_VARIABLE zig OUTPUT_STRIP_TRAILING_WHITESPACE)
  install(FILES "${zig}/lib/libc/mingw/COPYING" DESTINATION "${SKBUILD_METADATA_DIR}/licenses/mingw-w64" OPTIONAL)
endif()
