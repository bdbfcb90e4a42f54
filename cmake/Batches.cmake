# Unity builds. Each unit spends about five seconds on torch's templates, even with a precompiled
# header, so files are compiled together. Those of one unit must not share a private name, unless
# they use the namespace THIS_FILE.

# Adds the sources under the given folders of csrc/. A unit holds up to `size` files of one folder.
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

# Makes one unit of folders that are small, or that include the same large headers.
function(join_batches)
  list(TRANSFORM ARGN REPLACE "(.+)" "csrc/\\1/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB sources ${patterns})
  string(MAKE_C_IDENTIFIER "${ARGN}" group)
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
endfunction()
