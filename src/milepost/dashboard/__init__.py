"""`milepost view`. It only reads run folders, and needs neither PyTorch nor a network."""

from milepost.dashboard.server import serve_dashboard

__all__ = ["serve_dashboard"]
