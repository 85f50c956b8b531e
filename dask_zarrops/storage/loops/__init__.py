"""Reading a region for a consumer that takes its chunks in any order."""
