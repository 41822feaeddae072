"""The operator's input: the keyboard, a SpaceMouse or a gamepad."""
