"""From a plan to tasks: the partition, reading, the running state and the tree.

box     a range of positions along each axis; each task has one
cell    one position on the kept axes, and so one row of a state
tile    the cells of a task's box; or, of a stored array, a chunk or a part of a shard
slab    a box of whole chunks, which is read to be cut into other boxes
part    a box in which each of the plan's views is a single expression
window  what a task holds at once of several stored arrays
strip   the piece of a window that expressions run on, which fits the cache
"""
