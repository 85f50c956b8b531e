"""What other tools make of a store, kept true in a copy. Each module edits a ``CopyDraft``."""
