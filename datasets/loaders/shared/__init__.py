"""What the loaders share: finding a data set, reading its labels, and assembling it."""
