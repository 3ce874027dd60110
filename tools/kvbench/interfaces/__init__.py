"""One rank of the benchmark that times each feature through each interface."""
