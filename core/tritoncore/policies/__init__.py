"""Who runs next. Nothing here does I/O, takes a lock or reads a clock: it is given the time."""
