"""Text generation. `instance` serves requests from an `Engine`, which `continuous` implements."""
