from epochless.cli import main

raise SystemExit(main())
