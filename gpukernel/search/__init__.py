"""Cross-validated search that shares work between cells and folds."""

from gpukernel.search.grid import GridSearchCV

__all__ = ["GridSearchCV"]
