"""The cases of cpu_vs_torch.py, a module for each family."""
