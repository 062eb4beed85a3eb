from samestep.cli import main

raise SystemExit(main())
