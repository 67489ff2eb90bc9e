"""`python main.py` and `rgat-bench` are the same program."""

from rgat_bench.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
