# Runs a plan: the executor and its kernels, the trainer, its data and its checkpoints.
sbp_folder(USES report comm)
target_link_libraries(sbp_runtime PRIVATE PkgConfig::LIBARCHIVE PkgConfig::BPE Threads::Threads)

# SentencePiece has only a C++ interface.
if(CMAKE_CXX_COMPILER AND SENTENCEPIECE_FOUND)
  target_sources(sbp_runtime PRIVATE tokenizer/sentencepiece.cc)
  set_target_properties(sbp_runtime PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF)
  target_compile_definitions(sbp_runtime PRIVATE SBP_WITH_SENTENCEPIECE)
  target_link_libraries(sbp_runtime PRIVATE PkgConfig::SENTENCEPIECE stdc++)
else()
  message(NOTICE "SentencePiece is left out: it needs libsentencepiece-dev and g++")
endif()
