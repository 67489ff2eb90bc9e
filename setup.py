"""For tools that call setup.py directly. The package is described in pyproject.toml."""

from setuptools import setup

setup()
