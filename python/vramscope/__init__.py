"""GPU memory for PyTorch: will it fit, where does it go, and why did it run out."""
