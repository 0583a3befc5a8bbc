"""For each task, a cell around an imported graph, and a function `fit` that says whether and how a graph suits it."""
