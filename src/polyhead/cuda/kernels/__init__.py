"""The code that runs on the card. Every kernel ends with a compile-time `Spec`."""
