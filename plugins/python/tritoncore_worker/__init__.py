"""The process that runs one instance of a Python model. Not a public API.

It runs in the model's own interpreter, so it uses only Python 3.9 and NumPy 1 or 2, and of
the core only `tritoncore.ipc.portable`.
"""
