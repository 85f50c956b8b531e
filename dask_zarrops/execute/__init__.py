"""From a partitioned plan to tasks: reading, reducing, storing and changing layout.

box      a range of positions along each axis; each task has one
cell     one position on the kept axes, and so one row of a state
tile     the cells of a task's box; or, of a stored array, a chunk or a part of a shard
slab     a box of whole chunks, which is read to be cut into other boxes
segment  a box in which each of the plan's views is a single expression
window   the chunks that a task holds at once, of one stored array or of several
strip    the piece of a window that expressions run on, which fits the cache
pack     the values of some chunks, flat and in any order, for a result that keeps no axis
pass     one read of the inputs; a statistic may need several
"""
