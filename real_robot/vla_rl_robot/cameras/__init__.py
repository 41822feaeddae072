"""From a camera's frames to a policy's images."""
