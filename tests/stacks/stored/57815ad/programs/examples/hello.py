"""Hello from every rank. With no stack named, the ranks run on this machine."""

import socket

import gpupool as gp


@gp.distributed(gpus=2)
def hello(greeting):
    print(f"{greeting} from rank {gp.runtime.get_global_rank()} of {gp.runtime.get_world_size()}")
    return socket.gethostname()


if __name__ == "__main__":
    print(hello.distributed("Hello"))
