"""What the two peers share: the world that they report, and their orders, which come as lines of JSON."""

import json
import sys
import threading
import time

WORLD = {
    "fingers": [0.03, 0.031],
    "mode": 2,
    "age": {},  # seconds by topic, or None for a stamp of zero
    "grasp_error": "",
    **json.loads(sys.argv[1]),
}
HEARD = {"target": [], "joint_target": [], "move": [], "grasp": [], "gripper": [], "recover": [], "steps": []}


def run(publish, orders):
    """Publishes at 30 Hz, and answers each order with all that was heard."""

    def repeat():
        while True:
            with lock:
                publish()
            time.sleep(1 / 30)

    lock = threading.Lock()
    threading.Thread(target=repeat, daemon=True).start()
    for line in sys.stdin:
        name, arguments = json.loads(line)
        with lock:
            result = {"set": WORLD.update, **orders}[name](**arguments)
        print(json.dumps({**HEARD, "result": result}), flush=True)
    lock.acquire()
