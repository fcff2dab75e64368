# Every source of graphs: the built-in families, and model files.
sbp_folder(USES formats EXCEPT "import/(onnx|openvino)/[^/]*")

if(SBP_EXPAT_FOUND)
  sbp_sources(openvino import/openvino)
  target_sources(sbp_models PRIVATE ${openvino})
  target_compile_definitions(sbp_models PRIVATE SBP_WITH_OPENVINO)
else()
  message(NOTICE "OpenVINO IR is left out: it needs libexpat1-dev")
endif()

find_program(SBP_PROTOC_C protoc-c)
find_path(SBP_ONNX_PROTO_DIR onnx.proto PATH_SUFFIXES onnx)
if(SBP_PROTOBUF_FOUND AND SBP_PROTOC_C AND SBP_ONNX_PROTO_DIR)
  set(generated ${PROJECT_BINARY_DIR}/generated)
  file(MAKE_DIRECTORY ${generated})
  add_custom_command(OUTPUT ${generated}/onnx.pb-c.c ${generated}/onnx.pb-c.h VERBATIM
                     DEPENDS ${SBP_ONNX_PROTO_DIR}/onnx.proto
                     COMMAND ${SBP_PROTOC_C} -I${SBP_ONNX_PROTO_DIR} --c_out=${generated} onnx.proto)
  sbp_sources(onnx import/onnx)
  target_sources(sbp_models PRIVATE ${onnx} ${generated}/onnx.pb-c.c)
  target_include_directories(sbp_models SYSTEM PRIVATE ${generated})
  target_compile_definitions(sbp_models PRIVATE SBP_WITH_ONNX)
  target_link_libraries(sbp_models PRIVATE PkgConfig::SBP_PROTOBUF)
  set(SBP_READS_ONNX ON PARENT_SCOPE)
else()
  message(NOTICE "ONNX is left out: it needs protobuf-c-compiler, libprotobuf-c-dev and libonnx-dev")
endif()
