zarrops:
  split-every: 8            # results merged by one task of the tree
  batch-size: 32 MiB        # decoded bytes that one task reads or writes
  task-memory: 128 MiB      # what one task holds
  min-compile-size: 32 MiB  # a smaller job does not load Numba
  requests-in-flight: 128   # to remote stores, from one process
  memory-in-flight: 256 MiB # decoded size of the chunks that those requests are for
  scratch: null             # where a change of layout spills; null: a write's work area, or Dask's temporary directory
  device: auto              # auto: where the block lives; cpu; gpu: upload host blocks too
  max-bins: 16777216        # bins of one histogram, over all its dimensions
  max-chunk-size: 2 GiB     # decoded size of one stored chunk
  max-distinct: 10000000    # distinct values in value_counts
  max-labels: 10000000      # groups of one groupby, or objects of one regionprops
  max-state-size: 1 GiB     # state that cannot be cut into tiles, or a summary
