"""From a policy's chunks to the targets that the bridge is given, and their timing."""
