"""Parts that several methods use. docs/method-interface.md describes those that a method's author needs."""
