"""The writer: sizes, ownership of stored objects, commit, resume and copy."""
