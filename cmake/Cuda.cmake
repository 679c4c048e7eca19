# The CUDA driver API's headers. The driver itself is loaded at run time, so nothing is linked and
# nvcc is not needed. Headers older than CUDA 13 lack calls that we use, and are passed over.

file(GLOB wheel_folders
  ${PROJECT_BINARY_DIR}/venv/lib/python*/site-packages/nvidia/cu*/include
  ${PROJECT_SOURCE_DIR}/build/venv/lib/python*/site-packages/nvidia/cu*/include)
set(cuda_headers "")
foreach(folder ${CUDAToolkit_ROOT}/include $ENV{CUDA_HOME}/include $ENV{CUDA_PATH}/include
    /usr/local/cuda/include /opt/cuda/include /usr/include ${wheel_folders})
  if(NOT cuda_headers AND EXISTS ${folder}/cuda.h AND EXISTS ${folder}/cudaTypedefs.h)
    file(STRINGS ${folder}/cuda.h line REGEX "^#define CUDA_VERSION [0-9]+")
    string(REGEX MATCH "[0-9]+" version "${line}")
    if(version GREATER_EQUAL 13000)
      set(cuda_headers ${folder})
    endif()
  endif()
endforeach()

if(NOT cuda_headers)
  message(FATAL_ERROR "No cuda.h of CUDA 13 or later was found. Run ./dev build, which installs "
    "the nvidia-cuda-runtime wheel into build/venv, or name a Toolkit with -DCUDAToolkit_ROOT.")
endif()
message(STATUS "CUDA driver headers: ${cuda_headers}")
include_directories(SYSTEM ${cuda_headers})
