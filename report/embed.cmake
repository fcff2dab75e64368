# Makes the C file OUT, which has the text of the file IN as the array NAME. A line
# `/* include FILE */` there stands for that file.
get_filename_component(folder ${IN} DIRECTORY)
file(READ ${IN} text)
string(REGEX MATCHALL "/[*] include [a-z.]+ [*]/" lines "${text}")
foreach(line ${lines})
  string(REGEX REPLACE "/[*] include ([a-z.]+) [*]/" "\\1" name ${line})
  file(READ ${folder}/${name} part)
  string(REPLACE "${line}" "${part}" text "${text}")
endforeach()
string(HEX "${text}" digits)
string(REGEX REPLACE "(..)" "0x\\1," bytes ${digits})
file(WRITE ${OUT} "const unsigned char ${NAME}[] = {${bytes}0};\n")
