"""The benchmark's definition: task splits, partitions, evaluation and metrics."""
