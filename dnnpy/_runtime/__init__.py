"""Engines, streams and memories, and the runtimes that stand behind them."""
