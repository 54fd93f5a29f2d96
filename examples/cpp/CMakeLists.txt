# cmake -S examples/cpp -B build -Ducc_rs_DIR="$(ucc-rs build --cmake)" && cmake --build build
cmake_minimum_required(VERSION 3.18)
project(all_reduce LANGUAGES CXX)

find_package(ucc_rs CONFIG REQUIRED)

add_executable(all_reduce all_reduce.cpp)
target_link_libraries(all_reduce PRIVATE ucc_rs::ucc_rs)
