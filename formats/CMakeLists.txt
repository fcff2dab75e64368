# Bytes to values and back. It knows no plan.
sbp_folder(USES libsbp EXCEPT xml.c)
target_link_libraries(sbp_formats PRIVATE PkgConfig::SBP_PARSERS)
if(SBP_EXPAT_FOUND)
  target_sources(sbp_formats PRIVATE xml.c)
  target_link_libraries(sbp_formats PRIVATE PkgConfig::SBP_EXPAT)
endif()
