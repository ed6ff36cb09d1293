from ffscil.cli.main import main

raise SystemExit(main())
