"""Trials, hardware ceilings and reports, which compare runs or explain them."""
