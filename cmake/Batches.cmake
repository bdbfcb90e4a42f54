# Adds the sources under the given folders of csrc/, compiled up to `size` at a time as one unit.
# Each unit spends seconds on torch's templates before its first line, even with a precompiled
# header. A unit holds files of one folder, so only those must not share a private name.
function(add_in_batches target size)
  set_target_properties(${target} PROPERTIES
                        UNITY_BUILD ON UNITY_BUILD_MODE GROUP UNITY_BUILD_UNIQUE_ID THIS_FILE)
  list(TRANSFORM ARGN REPLACE "(.+)" "csrc/\\1/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${patterns})
  target_sources(${target} PRIVATE ${sources})
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER ${folder} folder)
    math(EXPR batch "(${count_${folder}} + 0) / ${size}")
    math(EXPR count_${folder} "${count_${folder}} + 1")
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder}_${batch})
  endforeach()
endfunction()
