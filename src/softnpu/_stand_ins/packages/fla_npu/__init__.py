"""softnpu's stand-in for the package of linear attention kernels that vllm-ascend imports."""
