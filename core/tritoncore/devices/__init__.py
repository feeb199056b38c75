"""The machine's CPUs and GPUs: what there is, and which instance goes where."""
