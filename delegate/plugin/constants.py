"""The constants that the plugin library and its Python half share."""

RUNTIME_DIRECTORY_KEY = "litert-runtime-folder"
ENVIRONMENT_ADDRESS_KEY = "litert-environment-address"
"""The only two options that the library passes when it is loaded as an accelerator. They identify the environment."""
