"""Flags in, text out. Errors become exit codes here and nowhere else."""
