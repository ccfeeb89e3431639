"""`dnnpy doctor`: what this machine has, and whether dnnpy is right and fast on it."""
