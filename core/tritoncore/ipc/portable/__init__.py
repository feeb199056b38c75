"""The frames, the shared memory, and the child's end of the link.

A Python model may run in an interpreter that lacks tritoncore, where this package is loaded by its
location. So it uses only Python 3.9 and NumPy 1 or 2, and imports nothing else of ours.
"""
