cmake_minimum_required(VERSION 3.16)
project(build_model CXX)

find_package(castiron REQUIRED)
add_executable(build_model build_model.cpp)
target_compile_features(build_model PRIVATE cxx_std_17)
target_link_libraries(build_model PRIVATE castiron::castiron)
