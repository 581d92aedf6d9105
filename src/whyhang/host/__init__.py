"""`whyhang.watch()`, inside the process that calls it: the host. The watcher runs beside it."""
