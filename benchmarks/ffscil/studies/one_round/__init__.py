"""Personalising in one exchange: w = w_g + B a, with a fitted by ridge regression from K shots."""
