"""Only on the path to `patch_for_hcom`. There is no graph engine here."""
