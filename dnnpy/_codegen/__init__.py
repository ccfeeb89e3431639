"""What every kernel is written with: views, problems, sources and the epilogue."""
