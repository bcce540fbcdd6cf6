"""For tests that run the command in the background, through the fixture `spawn`."""

import socket

PATIENCE = 300  # seconds


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def ended(process, status=0):
    out, err = process.communicate(timeout=PATIENCE)
    assert process.returncode == status and "Traceback" not in err, err
    return out, err
