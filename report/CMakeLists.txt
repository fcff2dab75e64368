# All that is said of a plan: the summary, the page, the plan file, explain, diff and the exports.
sbp_folder(USES diagnose)

# The text of `file` becomes sbp_<name>_text. Further arguments are the files that it includes.
function(sbp_embed name file)
  add_custom_command(OUTPUT ${name}_text.c DEPENDS embed.cmake ${file} ${ARGN} VERBATIM
                     COMMAND ${CMAKE_COMMAND} -DIN=${CMAKE_CURRENT_SOURCE_DIR}/${file}
                             -DNAME=sbp_${name}_text -DOUT=${name}_text.c
                             -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake)
  target_sources(sbp_report PRIVATE ${name}_text.c)
endfunction()

file(GLOB page CONFIGURE_DEPENDS page/*.js page/*.css)
sbp_embed(page page/page.html ${page})
sbp_embed(torchtitan export/scripts/titan_job.py)
sbp_embed(trainer export/scripts/trainer_job.py)
