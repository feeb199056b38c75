"""The machine's CPUs and GPUs: what there is, which instance goes where, and how busy they are."""
