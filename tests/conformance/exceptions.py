"""The operator and dtype pairs on which npu and the CPU are known to disagree."""

# (names, dtypes, reason)
EXCEPTIONS = []
