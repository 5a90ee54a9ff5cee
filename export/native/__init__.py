"""The native code of an exported library. It is the same for every model, and reads the model from the constants."""
