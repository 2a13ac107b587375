# CMake reads this file before it chooses a generator.
#
# scikit-build-core names Visual Studio's generator if Visual Studio is installed. If not, CMake
# would take NMake, which is then missing too, and fail before it had looked for any compiler.
if(CMAKE_HOST_WIN32 AND SKBUILD AND NOT DEFINED ENV{CMAKE_GENERATOR})
  set(CMAKE_GENERATOR Ninja CACHE INTERNAL "")
  set(CMAKE_BUILD_TYPE Release CACHE STRING "")
endif()
