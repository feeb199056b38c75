"""The program of a host process: it enters one backend's hooks, and runs its instances.

The main thread reads the server's messages, and does nothing that blocks. Each instance has its
own thread, as it has in the server, and another thread runs the loop that `Services` promises.
"""
