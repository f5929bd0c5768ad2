"""One file for each architecture: its config, and its forward pass as ops. None knows a file format or a back end."""
