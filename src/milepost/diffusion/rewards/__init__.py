"""The built-in rewards of images and videos. Only rewards' processes import them."""
