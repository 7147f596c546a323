cmake_minimum_required(VERSION 3.18)
project(reference CXX)

# Add the directory of ONNX Runtime, and of OpenCV if it is not the system's, to CMAKE_PREFIX_PATH.
find_path(ONNXRUNTIME_INCLUDE onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)
find_path(OPENCV_INCLUDE opencv2/imgcodecs.hpp PATH_SUFFIXES opencv4 REQUIRED)

add_executable(reference reference.cpp)
target_compile_features(reference PRIVATE cxx_std_17)
target_include_directories(reference SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE} ${OPENCV_INCLUDE})
target_link_libraries(reference PRIVATE ${ONNXRUNTIME_LIBRARY})
# conda-forge's ONNX Runtime needs the libstdc++ beside it, which can be newer than the compiler's.
get_filename_component(ONNXRUNTIME_DIRECTORY ${ONNXRUNTIME_LIBRARY} DIRECTORY)
target_link_directories(reference PRIVATE ${ONNXRUNTIME_DIRECTORY})
foreach(module core imgproc imgcodecs)
    find_library(OPENCV_${module} opencv_${module} REQUIRED)
    target_link_libraries(reference PRIVATE ${OPENCV_${module}})
endforeach()
