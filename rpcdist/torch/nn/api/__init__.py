"""Here because torch documents RemoteModule under this path too."""
