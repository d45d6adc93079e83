"""One module or package per process. Each has `tree(process)`, which declares its actors."""
