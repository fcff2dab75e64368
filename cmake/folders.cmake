# The C files in and below the given folders.
function(sbp_sources variable)
  list(TRANSFORM ARGN APPEND "/*.c" OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()

# sbp_folder(USES folder... [EXCEPT regex]) makes the objects sbp_FOLDER of the current folder. Its
# include path has links to itself and to the folders that it uses, so no later header can be found.
function(sbp_folder)
  cmake_parse_arguments(arg "" EXCEPT USES ${ARGN})
  get_filename_component(folder ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  sbp_sources(sources .)
  if(arg_EXCEPT)
    list(FILTER sources EXCLUDE REGEX "/${arg_EXCEPT}$")
  endif()
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${CMAKE_CURRENT_BINARY_DIR}/${folder} SYMBOLIC)
  add_library(sbp_${folder} OBJECT ${sources})
  target_include_directories(sbp_${folder} PUBLIC ${CMAKE_CURRENT_BINARY_DIR} ${PROJECT_SOURCE_DIR}/include)
  list(TRANSFORM arg_USES PREPEND sbp_)
  target_link_libraries(sbp_${folder} PUBLIC ${arg_USES})
  set_target_properties(sbp_${folder} PROPERTIES OPTIMIZE_DEPENDENCIES ON)
endfunction()

# A library for users, of the given objects. It exports the functions of the headers. Hidden
# visibility is not enough, since GCC exports what it clones for several instruction sets.
function(sbp_shared_library name exported)
  cmake_parse_arguments(arg "" "" "OBJECTS;HEADERS" ${ARGN})
  set(symbols ${PROJECT_BINARY_DIR}/${name}.map)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${arg_HEADERS})
  foreach(header ${arg_HEADERS})
    file(READ ${header} text)
    string(REGEX MATCHALL "\nSBP_API [^(]*" declarations "${text}")
    list(TRANSFORM declarations REPLACE ".*[ *\n]" "")
    list(APPEND functions ${declarations})
  endforeach()
  file(CONFIGURE OUTPUT ${symbols} CONTENT "{ global: @functions@; local: *; };\n" @ONLY)
  add_library(${name} SHARED)
  add_library(sbp::${exported} ALIAS ${name})
  set_target_properties(${name} PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0 LINKER_LANGUAGE C
                        EXPORT_NAME ${exported} LINK_DEPENDS ${symbols})
  target_include_directories(${name} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                             $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_link_libraries(${name} PRIVATE ${arg_OBJECTS})
  target_link_options(${name} PRIVATE LINKER:--version-script=${symbols})
endfunction()
