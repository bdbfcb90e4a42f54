"""The backend's configuration."""
