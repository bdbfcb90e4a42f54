"""How softnpu fits an environment: its compiled backends, and its record as `torch-npu`."""
