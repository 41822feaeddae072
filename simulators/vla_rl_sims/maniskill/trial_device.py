"""A script that opens the Vulkan device in argv and prints its name. It runs apart, since broken drivers crash."""

import re
import sys


def main() -> None:
    import sapien

    device = sapien.Device(sys.argv[1])
    sapien.Scene([sapien.render.RenderSystem(device)])
    sapien.render.RenderMaterial()
    # Its own name for whatever draws without CUDA is "cpu".
    usable = re.findall(r"GPU: (.*)\n\s*Supported: 1", sapien.render.get_device_summary())
    print(device.name if device.is_cuda() else next(iter(usable), device.name))


if __name__ == "__main__":
    main()
