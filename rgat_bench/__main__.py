from rgat_bench.cli.main import main

raise SystemExit(main())
