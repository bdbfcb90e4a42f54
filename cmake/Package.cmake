# What a wheel holds besides Python and backends. An editable install finds these in the repository.
if(SKBUILD AND NOT SKBUILD_STATE STREQUAL "editable")
  # For `softnpu build`.
  install(DIRECTORY cmake csrc DESTINATION softnpu/_sources)
  install(FILES CMakeLists.txt DESTINATION softnpu/_sources)
  # Makes importlib.metadata answer for torch-npu. A wheel may hold only one .dist-info, hence the
  # older form, which pip also refuses to replace.
  install(FILES src/torch_npu.egg-info DESTINATION .)
endif()
