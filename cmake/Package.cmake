# What a wheel holds besides Python and backends.
if(SKBUILD)
  # softnpu/_install/record.py explains these two.
  install(FILES packaging/torch_npu.egg-info packaging/softnpu.pth DESTINATION .)
  if(NOT SKBUILD_STATE STREQUAL "editable")
    # For `softnpu build`. An editable install finds them in the repository.
    install(DIRECTORY cmake csrc DESTINATION softnpu/_sources)
    install(FILES CMakeLists.txt DESTINATION softnpu/_sources)
  endif()
endif()
