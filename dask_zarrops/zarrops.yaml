zarrops:
  split-every: 8            # results merged by one task of the tree
  batch-size: 32 MiB        # decoded bytes that one task reads or writes
  device: auto              # auto: where the block lives; cpu; gpu: upload host blocks too
  max-bins: 16777216        # bins of one histogram, over all its dimensions
  max-chunk-size: 2 GiB     # decoded size of one stored chunk
  max-distinct: 10000000    # distinct values in value_counts
  max-state-size: 1 GiB     # running state for the axes that a statistic keeps
