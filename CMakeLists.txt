cmake_minimum_required(VERSION 3.20)
project(partywall LANGUAGES NONE)

set(NATIVE ${CMAKE_CURRENT_SOURCE_DIR}/src/partywall/engine/native)

# Only the embedded engine needs a compiler. It is left out where there is none, or when asked.
# A compiler that is there and fails is an error, since pip would hide a warning.
find_program(ANY_COMPILER NAMES c++ g++ clang++ NO_CMAKE_SYSTEM_PATH)
if(NOT ANY_COMPILER AND DEFINED ENV{CXX})
  get_filename_component(ANY_COMPILER "$ENV{CXX}" PROGRAM PROGRAM_ARGS CXX_FLAGS_IN_ITS_NAME)
endif()
set(UNWANTED "$ENV{PARTYWALL_WITHOUT_ENGINE}")
if(SKBUILD AND (UNWANTED OR NOT (ANY_COMPILER OR CMAKE_CXX_COMPILER OR CMAKE_TOOLCHAIN_FILE)))
  message(WARNING "Partywall is being built without its embedded engine.")
  install(FILES ${NATIVE}/not_built.py DESTINATION partywall/engine RENAME _native.py)
  return()
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

add_library(arithmetic STATIC
  ${NATIVE}/encoder/encoder.cpp
  ${NATIVE}/encoder/encoder_block.cpp
  ${NATIVE}/encoder/encoder_spec.cpp
  ${NATIVE}/encoder/pooling.cpp
  ${NATIVE}/kernels/choose.cpp
  ${NATIVE}/layers/gated_delta_net.cpp
  ${NATIVE}/layers/gated_mlp.cpp
  ${NATIVE}/layers/kv_cache.cpp
  ${NATIVE}/layers/latent_attention.cpp
  ${NATIVE}/layers/layer.cpp
  ${NATIVE}/layers/layer_inputs.cpp
  ${NATIVE}/layers/mixture_of_experts.cpp
  ${NATIVE}/layers/paged_attention.cpp
  ${NATIVE}/layers/router.cpp
  ${NATIVE}/matrix.cpp
  ${NATIVE}/model.cpp
  ${NATIVE}/pages.cpp
  ${NATIVE}/sampling.cpp
  ${NATIVE}/spec.cpp
  ${NATIVE}/step.cpp
  ${NATIVE}/thread_pool.cpp
  ${NATIVE}/weights.cpp)
target_include_directories(arithmetic PUBLIC ${NATIVE})
target_link_libraries(arithmetic PUBLIC Threads::Threads)
# A compiler that fuses or reorders float operations would change the bits.
target_compile_options(arithmetic PRIVATE -Wall -Wextra -fno-fast-math -ffp-contract=off)
# Compiling these as one file takes less than half the time. So their private names must differ.
set_target_properties(arithmetic PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

function(add_kernel_set name)
  target_sources(arithmetic PRIVATE ${NATIVE}/kernels/${name}.cpp)
  set_source_files_properties(${NATIVE}/kernels/${name}.cpp PROPERTIES
    COMPILE_OPTIONS "${ARGN}" SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

add_kernel_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernel_set(avx2 -mavx2 -mfma -mf16c)
  add_kernel_set(avx2_vnni -mavx2 -mfma -mf16c -mavxvnni)
  add_kernel_set(avx512 -mavx512f -mavx512bw -mfma)
  add_kernel_set(avx512_vnni -mavx512f -mavx512bw -mavx512vnni -mfma)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernel_set(neon)
  add_kernel_set(neon_dot -march=armv8.2-a+dotprod)
endif()

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NOMINSIZE ${NATIVE}/bindings.cpp)
  target_link_libraries(_native PRIVATE arithmetic)
  install(TARGETS _native LIBRARY DESTINATION partywall/engine COMPONENT engine)
  # The lab's faulty layers are a module of their own, which the serving path never loads.
  nanobind_add_module(_faulty_layers src/partywall/lab/native/faulty_layers.cpp)
  target_link_libraries(_faulty_layers PRIVATE arithmetic)
  install(TARGETS _faulty_layers LIBRARY DESTINATION partywall/lab COMPONENT lab)
else()
  # The engine without Python, for emulators and sanitizers.
  add_executable(forward tests/native/forward.cpp)
  target_link_libraries(forward PRIVATE arithmetic)
endif()
