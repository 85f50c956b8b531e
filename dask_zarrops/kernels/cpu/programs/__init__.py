"""Elementwise steps and the reductions after them, as one call that does not hold the GIL.

A *program* is a list of calls of loops that exist already: NumPy's own for each step, and this
package's for each reducer. So nothing is compiled for an expression, and it has NumPy's bits. A
window is cut into *patches* of a few thousand values, and all the calls run on one patch before the
next, so that what lies between two steps never leaves the cache. A *register* holds one patch.
"""
