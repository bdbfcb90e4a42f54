import importlib.util

# Triton is an extra, which the environments of other torches do not have.
collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]
