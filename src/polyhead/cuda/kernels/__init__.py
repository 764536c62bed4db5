"""The code that runs on the card. Every kernel ends with a `Call` and a compile-time `Spec`."""
