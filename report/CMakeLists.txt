# All that is said of a plan: the summary, the page, the plan file, explain, diff and the exports.
sbp_folder(USES diagnose)

file(GLOB page CONFIGURE_DEPENDS page/*.html page/*.js page/*.css page/embed.cmake)
add_custom_command(OUTPUT page_text.c DEPENDS ${page} VERBATIM
                   COMMAND ${CMAKE_COMMAND} -DPAGE=${CMAKE_CURRENT_SOURCE_DIR}/page/page.html
                           -DOUT=page_text.c -P ${CMAKE_CURRENT_SOURCE_DIR}/page/embed.cmake)
target_sources(sbp_report PRIVATE page_text.c)
