"""Graphs of operations, their derivatives, and the register programs that a kernel runs."""
