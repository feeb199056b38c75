"""Memory that clients register, so that their tensors need not cross a socket."""
