# The module for a Python that cannot run here, from its headers alone.
add_library(_fusedloss MODULE ${module_sources})
set_target_properties(_fusedloss PROPERTIES PREFIX "" SUFFIX "${FUSEDLOSS_MODULE_SUFFIX}")
target_link_libraries(_fusedloss PRIVATE pybind11::headers)
# It has a C++ runtime of its own, so it must not share pybind11's state with other modules.
target_compile_definitions(_fusedloss PRIVATE PYBIND11_COMPILER_TYPE="_fusedloss")

if(WIN32)
  set(headers "${FUSEDLOSS_TARGET_PYTHON}/include")
  file(GLOB import_library "${FUSEDLOSS_TARGET_PYTHON}/libs/python3[0-9]*.lib")
  target_link_libraries(_fusedloss PRIVATE ${import_library})
else()
  file(GLOB headers "${FUSEDLOSS_TARGET_PYTHON}/include/python3.*")
endif()
target_include_directories(_fusedloss SYSTEM PRIVATE ${headers})
if(APPLE)
  target_link_options(_fusedloss PRIVATE "SHELL:-undefined dynamic_lookup")
endif()
