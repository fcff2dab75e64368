# A user's project, for scripts/check-packages.sh. It fetches sbp from REPOSITORY, or else finds it.
cmake_minimum_required(VERSION 3.18)
project(user LANGUAGES C CXX)

if(REPOSITORY)
  include(FetchContent)
  FetchContent_Declare(sbp GIT_REPOSITORY ${REPOSITORY} GIT_TAG HEAD)
  FetchContent_MakeAvailable(sbp)
else()
  find_package(sbp 0.1 REQUIRED COMPONENTS run)

  # Each header stands alone in C++, and its macros do too.
  get_target_property(folder sbp::sbp INTERFACE_INCLUDE_DIRECTORIES)
  file(GLOB headers RELATIVE ${folder}/sbp ${folder}/sbp/*.h)
  foreach(header ${headers})
    file(WRITE ${PROJECT_BINARY_DIR}/${header}.cc "#include <sbp/${header}>\n")
    list(APPEND sources ${PROJECT_BINARY_DIR}/${header}.cc)
  endforeach()
  file(APPEND ${PROJECT_BINARY_DIR}/diagnose.h.cc "sbp_diagnose_options a = SBP_DIAGNOSE_OPTIONS_INIT;\n")
  file(APPEND ${PROJECT_BINARY_DIR}/run.h.cc "sbp_comm_options b = SBP_COMM_OPTIONS_INIT;\n"
       "sbp_trainer_options c = SBP_TRAINER_OPTIONS_INIT;\nauto d = &sbp_trainer_create;\n")
  configure_file(${EXAMPLE} plan_config.cc COPYONLY)
  add_executable(plan_in_cxx ${PROJECT_BINARY_DIR}/plan_config.cc ${sources})
  set_target_properties(plan_in_cxx PROPERTIES CXX_STANDARD 11 CXX_EXTENSIONS OFF NO_SYSTEM_FROM_IMPORTED ON)
  target_compile_options(plan_in_cxx PRIVATE -Wall -Wextra -Wpedantic -Werror)
  target_link_libraries(plan_in_cxx PRIVATE sbp::run)
endif()

add_executable(plan_config ${EXAMPLE})
target_link_libraries(plan_config PRIVATE sbp::sbp)
