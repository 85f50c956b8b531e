"""``summarize`` and the ``Summary`` that it gives."""
